#!/bin/bash
# Run a command beside a two-node Slurm. Start it in private namespaces, as `make test-cluster` does:
# the daemons then see only the loopback device, and end with the command.
set -euo pipefail

state=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$state"' EXIT
chmod 755 "$state"
mkdir "$state"/{controller,node1,node2}

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm looks for an address besides 127.0.0.1.

cat >"$state/slurm.conf" <<CONF
ClusterName=test
SlurmUser=root
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$state/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller.pid
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
KillWait=2
ReturnToService=2
NodeName=DEFAULT CPUs=1 RealMemory=4000
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002
PartitionName=main Nodes=node1,node2 Default=YES State=UP
CONF
# Job steps lose SLURM_CONF, so the file goes where Slurm looks by default, in this namespace only.
mount --bind "$state" /etc/slurm

retry() {
    for _ in {1..200}; do "$@" && return; sleep 0.1; done
    cat "$state"/*.log >&2
    return 1
}
both_idle() { [ "$(sinfo --noheader --states idle --format %D 2>/dev/null)" = 2 ]; }

mungekey --create --keyfile "$state/munge.key"
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" &>"$state/munge.log" &
retry test -S "$state/munge.socket"
slurmctld -D -i &>"$state/controller.log" &
for node in node1 node2; do slurmd -D -N $node &>"$state/$node.log" & done
retry both_idle

"$@"
