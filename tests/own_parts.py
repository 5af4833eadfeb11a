"""Parts as a researcher would write them, including those of docs/extending.md."""

import copy

import torch
from torch import nn

from cross_learning import FunctionalCrossLearning, Method, Metric, SummedMetric, Target, TaskNetworks


class Proximal(Method):
    """Minimises sum_t loss_t + strength / 2 * |theta_t - theta_g|^2."""

    splits_by_domain = True

    def __init__(self, strength: float = 0.1):
        self.strength = strength

    def squared_distance(self):
        central = [weight for weight in self.model.central.parameters() if weight.requires_grad]
        pairs = zip(self.model.tasks.weights(), central, strict=True)
        return sum((own - centre).square().sum() for tasks, centre in pairs for own in tasks)

    def objective(self, step):
        return step.total(step.loss) + self.strength / 2 * self.squared_distance()

    @torch.no_grad()
    def after_epoch(self, epoch):
        return {"squared_distance": float(self.model.over_all_domains(self.squared_distance()))}


class MedianError(Metric):
    higher_is_better = False

    def score(self, predictions, targets):
        return (predictions.flatten() - targets.flatten()).abs().quantile(0.5).item()


class Brier(SummedMetric):
    higher_is_better = False

    def per_row(self, predictions, targets):
        truth = nn.functional.one_hot(targets, predictions.shape[1])
        return (predictions.softmax(-1) - truth).square().sum(-1)


class Deviance(SummedMetric):
    higher_is_better = False

    def per_row(self, predictions, targets):
        log_rate, counts = predictions[:, 0], targets.flatten()
        return 2 * (torch.xlogy(counts, counts) - counts * log_rate - counts + log_rate.exp())


class Counts(Target):
    """Poisson regression: the network gives the logarithm of a rate."""

    num_outputs, metrics = 1, (Deviance(),)

    def loss(self, outputs, targets):
        return outputs[:, 0].exp() - targets.flatten() * outputs[:, 0]

    def decode(self, predictions):
        return {"rate": predictions[:, 0].exp().tolist()}


class Shifted(nn.Module):
    def __init__(self, trunk, shift):
        super().__init__()
        self.trunk, self.shift = trunk, shift

    def forward(self, inputs):
        return self.trunk(inputs) + self.shift


class Intercepts(TaskNetworks):
    """One shared network, and an intercept for each domain."""

    def __init__(self, network, count, example):
        super().__init__()
        self.trunk = copy.deepcopy(network)
        outputs = copy.deepcopy(network).eval()(example).shape[1]
        self.shifts = nn.ParameterList(torch.zeros(outputs) for _ in range(count))

    def forward(self, inputs, domains, sizes):
        return self.trunk(inputs) + torch.stack(list(self.shifts))[domains]

    def network(self, domain):
        return Shifted(self.trunk, self.shifts[domain])

    def start_from(self, central):
        self.trunk.load_state_dict(central.state_dict())

    def shared_parts(self):
        return [self.trunk]


class Tightening(Proximal):
    """Has a state: its strength doubles after every epoch."""

    def after_epoch(self, epoch):
        self.strength *= 2
        return {"strength": self.strength}

    def state_dict(self):
        return {"strength": torch.tensor(self.strength, dtype=torch.float64)}

    def load_state_dict(self, state):
        self.strength = state["strength"].item()


class Loose(Proximal):
    """Takes epsilon, so a sweep varies it."""

    def __init__(self, epsilon: float = 1.0):
        super().__init__(1 / epsilon)


class Subclass(FunctionalCrossLearning):
    def on_train_end(self):
        self.history[-1]["subclass"] = 1.0


def absolute_error(outputs, targets):
    return (outputs - targets).abs().sum(-1)


class SeveralOutputs(nn.Module):
    """Gives its logits among other things, one of which only training computes."""

    def __init__(self, input_shape, num_outputs, kind="tuple", always=False):
        super().__init__()
        self.main, self.auxiliary = nn.Linear(input_shape[0], num_outputs), nn.Linear(input_shape[0], 7)
        self.kind, self.always = kind, always

    def forward(self, inputs):
        logits = self.main(inputs)
        if not (self.training or self.always):
            return logits
        other = self.auxiliary(inputs) if self.training else inputs
        return (logits, other) if self.kind == "tuple" else {"other": other, "logits": logits}
