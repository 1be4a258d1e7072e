# From slurm_protocol_common.h: each release's protocol number, and the oldest one whose state and daemons it accepts.
releases:
  "20.11": [36, 34]
  "21.08": [37, 35]
  "22.05": [38, 36]
  "23.02": [39, 37]
  "23.11": [40, 38]
  "24.05": [41, 39]
  "24.11": [42, 39]
  "25.05": [43, 40]
  "25.11": [44, 41]
  "26.05": [45, 42]

# The later releases that a lab offers, by the Debian that its hosts are made from. `libraries` must come from the same
# suite, or libpmix-dev could not be installed beside that Slurm. `kept` must not: that suite's client of MariaDB looks
# for another socket than the hosts' server has.
lab:
  debian-13:
    "26.05": {suite: sid, pmix: false, libraries: [libhwloc-dev, libhwloc-plugins, libze1], kept: [libmariadb3]}

# What changing a key of slurm.conf takes, from slurm.conf(5) and scontrol(1). Any other key takes a reconfigure.
# Slurm forgets its jobs, the queued ones too.
empty_queue: [ClusterName, SelectType, StateSaveLocation, SwitchType]
# Running jobs lose their way to the daemons, or the daemons lose track of them.
drain: [AuthType, CredType, JobAcctGatherType, JobContainerType, ProctrackType, SlurmUser, SlurmctldPort, SlurmdPort,
        SlurmdSpoolDir, SlurmdUser]
restart: [AuthAltTypes, AuthInfo, CommunicationParameters, SlurmctldHost, SlurmctldParameters, SlurmctldPidFile,
          SlurmdParameters, SlurmdPidFile]
# From 23.11 on, a reconfigure starts new processes, and so covers these.
restart_before_23_11: [AccountingStorageEnforce, AccountingStorageHost, AccountingStorageTRES, AccountingStorageType,
                       CoreSpecPlugin, GresTypes, JobCompType, PreemptType,
                       MaxJobCount, MaxNodeCount, PluginDir, PowerPlugin, PriorityType, SchedulerType,
                       SelectTypeParameters, TaskPlugin, TopologyPlugin]
# Keys of a node's line that its running jobs do not depend on.
harmless_on_nodes: [Comment, Feature, Features, Reason, State, Weight]
