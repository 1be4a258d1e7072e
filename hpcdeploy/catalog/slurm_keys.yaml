# The keys that Slurm's parser knows, from the tables in its read_config.c and cgroup.c.
# `keys` were there by 20.11. `added` came with that release. From that in `ignored` on, Slurm
# logs an error and goes on; from that in `gone` on, it refuses the file.
# FastSchedule is the exception: the value 1 is only ignored.

# Lines of their own in slurm.conf.
cluster:
  keys: [AccountingStorageBackupHost, AccountingStorageEnforce, AccountingStorageExternalHost,
    AccountingStorageHost, AccountingStorageParameters, AccountingStoragePass,
    AccountingStoragePort, AccountingStorageTRES, AccountingStorageType, AcctGatherEnergyType,
    AcctGatherFilesystemType, AcctGatherInfinibandType, AcctGatherInterconnectType,
    AcctGatherNodeFreq, AcctGatherProfileType, AllowSpecResourcesUsage, AuthAltParameters,
    AuthAltTypes, AuthInfo, AuthType, BackupAddr, BackupController, BatchStartTimeout,
    BurstBufferParameters, BurstBufferType, CliFilterPlugins, ClusterName, CommunicationParameters,
    CompleteWait, ControlAddr, ControlMachine, CpuFreqDef, CpuFreqGovernors, CredType, CryptoType,
    DebugFlags, DefCPUPerGPU, DefMemPerCPU, DefMemPerGPU, DefMemPerNode, DependencyParameters,
    DisableRootJobs, DownNodes, EioTimeout, EnforcePartLimits, Epilog, EpilogMsgTime,
    EpilogSlurmctld, FairShareDampeningFactor, FederationParameters, FirstJobId, GpuFreqDef,
    GresTypes, GroupUpdateForce, GroupUpdateTime, HealthCheckInterval, HealthCheckNodeState,
    HealthCheckProgram, InactiveLimit, InteractiveStepOptions, JobAcctGatherFrequency,
    JobAcctGatherParams, JobAcctGatherType, JobCompHost, JobCompLoc, JobCompParams, JobCompPass,
    JobCompPort, JobCompType, JobCompUser, JobContainerType, JobFileAppend, JobRequeue,
    JobSubmitPlugins, KeepAliveTime, KillOnBadExit, KillWait, LaunchParameters, LaunchType,
    Licenses, LogTimeFormat, MailDomain, MailProg, MaxArraySize, MaxDBDMsgs, MaxJobCount, MaxJobId,
    MaxMemPerCPU, MaxMemPerNode, MaxStepCount, MaxTasksPerNode, MCSParameters, MCSPlugin,
    MessageTimeout, MinJobAge, MpiDefault, MpiParams, NodeFeaturesPlugins, NodeName, NodeSet,
    OverTimeLimit, PartitionName, PluginDir, PlugStackConfig, PreemptExemptTime, PreemptMode,
    PreemptType, PrEpParameters, PrEpPlugins, PriorityCalcPeriod, PriorityDecayHalfLife,
    PriorityFavorSmall, PriorityFlags, PriorityMaxAge, PriorityParameters,
    PrioritySiteFactorParameters, PrioritySiteFactorPlugin, PriorityType, PriorityUsageResetPeriod,
    PriorityWeightAge, PriorityWeightAssoc, PriorityWeightFairshare, PriorityWeightJobSize,
    PriorityWeightPartition, PriorityWeightQOS, PriorityWeightTRES, PrivateData, ProctrackType,
    Prolog, PrologEpilogTimeout, PrologFlags, PrologSlurmctld, PropagatePrioProcess,
    PropagateResourceLimits, PropagateResourceLimitsExcept, RebootProgram, ReconfigFlags,
    RequeueExit, RequeueExitHold, ResumeFailProgram, ResumeProgram, ResumeRate, ResumeTimeout,
    ResvEpilog, ResvOverRun, ResvProlog, ReturnToService, RoutePlugin, SbcastParameters,
    SchedulerParameters, SchedulerTimeSlice, SchedulerType, ScronParameters, SelectType,
    SelectTypeParameters, SlurmctldAddr, SlurmctldDebug, SlurmctldHost, SlurmctldLogFile,
    SlurmctldParameters, SlurmctldPidFile, SlurmctldPort, SlurmctldPrimaryOffProg,
    SlurmctldPrimaryOnProg, SlurmctldSyslogDebug, SlurmctldTimeout, SlurmdDebug, SlurmdLogFile,
    SlurmdParameters, SlurmdPidFile, SlurmdPort, SlurmdSpoolDir, SlurmdSyslogDebug, SlurmdTimeout,
    SlurmdUser, SlurmSchedLogFile, SlurmSchedLogLevel, SlurmUser, SrunEpilog, SrunPortRange,
    SrunProlog, StateSaveLocation, SuspendExcNodes, SuspendExcParts, SuspendProgram, SuspendRate,
    SuspendTime, SuspendTimeout, SwitchType, TaskEpilog, TaskPlugin, TaskPluginParam, TaskProlog,
    TCPTimeout, TmpFS, TopologyParam, TopologyPlugin, TrackWCKey, TreeWidth, UnkillableStepProgram,
    UnkillableStepTimeout, UsePAM, VSizeFactor, WaitTime, X11Parameters]
  added:
    "21.08": [AccountingStoreFlags, BcastExclude, BcastParameters, SwitchParameters]
    "22.05": [MaxNodeCount]
    "23.02": [MaxBatchRequeue, PreemptParameters, SuspendExcStates]
    "24.05": [HashPlugin, TLSParameters, TLSType]
    "24.11": [CertmgrParameters, CertmgrType, DataParserParameters]
    "25.05": [CertgenParameters, CertgenType, EpilogTimeout, PrologTimeout]
    "25.11": [CliFilterParameters, HttpParserType, JobCompPassScript, MetricsType, NamespaceType,
      UrlParserType]
    "26.05": [HealthCheckTimeout, LicenseParameters, MetricsAuthUsers, MetricsParameters,
      PowerAction, SlurmctldHttpAuthParameters, SlurmdHttpAuthParameters]
  ignored:
    "20.11": [SchedulerAuth]
    "23.11": [ExtSensorsFreq, ExtSensorsType, JobCredentialPrivateKey,
      JobCredentialPublicCertificate]
    "24.05": [CoreSpecPlugin, PowerParameters, PowerPlugin]
    "25.05": [GetEnvTimeout]
    "25.11": [AccountingStorageUser]
  gone:
    "15.08": [DynAllocPort]
    "17.11": [SlurmdPlugstack]
    "20.02": [FastSchedule]
    "20.11": [AccountingStorageLoc, ChosLoc, Layouts, MsgAggregationParams, SallocDefaultCommand]
    "21.08": [AccountingStoreJobComment, CacheGroups, CheckpointType, DefaultStorageHost,
      DefaultStorageLoc, DefaultStoragePass, DefaultStoragePort, DefaultStorageType,
      DefaultStorageUser, JobCheckpointDir, MemLimitEnforce, SchedulerPort, SchedulerRootFilter]
    "23.02": [SlurmctldPlugstack]
    "24.05": [SchedulerAuth]
    "25.05": [FrontendName]

# After NodeName.
node:
  keys: [BcastAddr, Boards, CoreSpecCount, CoresPerSocket, CpuBind, CPUs, CPUSpecList, Feature,
    Features, Gres, MemSpecLimit, NodeAddr, NodeHostname, Port, Procs, RealMemory, Reason, Sockets,
    SocketsPerBoard, State, ThreadsPerCore, TmpDisk, TRESWeights, Weight]
  added:
    "24.05": [RestrictedCoresPerGPU]
    "25.05": [Topology]
    "25.11": [GresConf, Parameters]
    "26.05": [SuspendTime]

# After PartitionName.
partition:
  keys: [AllocNodes, AllowAccounts, AllowGroups, AllowQos, Alternate, CpuBind, Default, DefaultTime,
    DefCPUPerGPU, DefMemPerCPU, DefMemPerGPU, DefMemPerNode, DenyAccounts, DenyQos, DisableRootJobs,
    ExclusiveUser, GraceTime, Hidden, LLN, MaxCPUsPerNode, MaxMemPerCPU, MaxMemPerNode, MaxNodes,
    MaxTime, MinNodes, Nodes, OverSubscribe, OverTimeLimit, PreemptMode, Priority,
    PriorityJobFactor, PriorityTier, QOS, ReqResv, RootOnly, SelectTypeParameters, Shared, State,
    TRESBillingWeights]
  added:
    "21.08": [ResumeTimeout, SuspendTime, SuspendTimeout]
    "23.02": [MaxCPUsPerSocket, PowerDownOnIdle]
    "24.05": [ExclusiveTopo]
    "25.05": [Topology]
    "26.05": [Exclusive]

# In cgroup.conf.
cgroup:
  keys: [AllowedDevicesFile, AllowedRAMSpace, AllowedSwapSpace, CgroupAutomount, CgroupMountpoint,
    ConstrainCores, ConstrainDevices, ConstrainRAMSpace, ConstrainSwapSpace, MaxRAMPercent,
    MaxSwapPercent, MemoryLimitEnforcement, MemoryLimitThreshold, MemorySwappiness, MinRAMSpace]
  added:
    "21.08": [CgroupPlugin]
    "22.05": [IgnoreSystemd, IgnoreSystemdOnFailure]
    "23.02": [EnableControllers, RootOwnedCgroups]
    "23.11": [SignalChildrenProcesses]
    "24.05": [SystemdTimeout]
    "25.05": [EnableExtraControllers]
    "25.11": [CgroupSlice]
    "26.05": [CgroupJobIdPaths]
  ignored:
    "21.08": [CgroupReleaseAgentDir]
  gone:
    "17.11": [CgroupSubsystems]
    "21.08": [TaskAffinity]
    "22.05": [CgroupReleaseAgentDir]
    "23.11": [AllowedKmemSpace, ConstrainKmemSpace, MaxKmemPercent, MinKmemSpace, RootOwnedCgroups]

# What took the place of a key that is gone.
instead:
  AccountingStoreJobComment: AccountingStoreFlags=job_comment
  DefaultStorageHost: AccountingStorageHost
  DefaultStoragePort: AccountingStoragePort
  DefaultStorageType: AccountingStorageType
  FastSchedule: SlurmdParameters=config_overrides, if it was 2
  MemLimitEnforce: JobAcctGatherParams=OverMemoryKill
  SallocDefaultCommand: LaunchParameters=use_interactive_step
  TaskAffinity: task/affinity in TaskPlugin

# Values that stop a daemon from that release on, each with what took its place.
gone_values:
  accounting_storage/filetxt: ["20.11", accounting_storage/slurmdbd]
  preempt/job_prio: ["19.05", preempt/qos]
  sched/hold: ["21.08", sched/builtin]
  select/cons_res: ["23.11", select/cons_tres]
  select/serial: ["19.05", select/cons_tres]
  taskpluginparam=cpusets: ["20.11", task/affinity without it]
  taskpluginparam=sched: ["21.08", task/affinity without it]
