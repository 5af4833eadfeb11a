#!/bin/bash
# Run a command beside a SLURM cluster of two nodes on this machine:   slurm.sh COMMAND [ARGUMENT...]
# It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
# The cluster has a temporary folder and namespaces of its own. Its only network is a private loopback interface, and
# all its processes end with the command.
set -euo pipefail

if [ "${1:?Give a command.}" != --inside ]; then
    for program in slurmctld slurmd sbatch munged ip unshare; do
        command -v $program >/dev/null || { echo "error: $program is missing. See the top of $0." >&2; exit 2; }
    done
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    unshare --net --pid --fork --kill-child --mount-proc bash "$0" --inside "$folder" "$@"
    exit
fi
folder=$2
shift 2

ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo finds no IPv4 address while 127.0.0.1 is the only one
unset "${!SLURM_@}" "${!SBATCH_@}"
export SLURM_CONF=$folder/slurm.conf LOOPBACK_SLURM=$folder MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo
chmod 755 "$folder"
mkdir "$folder"/{state,node1,node2}
cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
MessageTimeout=60
MinJobAge=3600
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

mungekey --create --keyfile "$folder/munge.key"
munged --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"
slurmctld
slurmd -N node1
slurmd -N node2
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --states idle --format %D)" = 2 ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$folder"/*.log >&2
exit 1
