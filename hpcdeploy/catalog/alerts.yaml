# Prometheus's rules. `needs` names the part of the cluster file that gives a rule its metrics.
- alert: HostDown
  expr: >-
    up{job="node"} == 0 unless on (instance)
    label_replace(hpcdeploy_node_state{state="maintenance"}, "instance", "$1", "host", "(.*)")
  for: 1m
  severity: critical
  summary: "{{ $labels.instance }} does not answer."
- alert: DiskFull
  expr: >-
    node_filesystem_avail_bytes{fstype!~"tmpfs|squashfs|ramfs|fuse.*"} / node_filesystem_size_bytes < 0.05
    and node_filesystem_readonly == 0
  for: 5m
  severity: warning
  summary: "{{ $labels.mountpoint }} on {{ $labels.instance }} has less than 5% free."
- alert: CheckFailed
  expr: hpcdeploy_check_status == 3 or hpcdeploy_node_fault == 1
  severity: warning
  summary: "{{ $labels.check }} fails on {{ $labels.host }}."
- alert: PortErrors
  expr: >-
    (increase(node_infiniband_link_downed_total[1h]) > 0
    or increase(node_infiniband_symbol_error_total[1h]) > 100
    or increase(node_infiniband_port_errors_received_total[1h]) > 100
    or increase(node_network_receive_errs_total[1h]) > 100) unless on (instance)
    label_replace(max_over_time(hpcdeploy_node_state{state="maintenance"}[1h]), "instance", "$1", "host", "(.*)")
  severity: warning
  summary: "{{ $labels.device }} on {{ $labels.instance }} has errors, or has lost its link."
- alert: SchedulerDown
  needs: scheduler
  expr: hpcdeploy_scheduler_up == 0 or time() - hpcdeploy_scheduler_timestamp_seconds > 300
  for: 2m
  severity: critical
  summary: The scheduler does not answer.
- alert: NodeOutOfService
  needs: scheduler
  expr: hpcdeploy_node_state{state=~"down|drained|draining"} == 1
  for: 15m
  severity: warning
  summary: "{{ $labels.host }} is {{ $labels.state }}."
- alert: JobsFailing
  needs: scheduler
  expr: hpcdeploy_jobs_failed >= 20
  severity: warning
  summary: "{{ $value }} jobs have failed in the last few minutes."
- alert: BrakeOn
  needs: health_check
  expr: hpcdeploy_healing_held_nodes > 0
  for: 1m
  severity: critical
  summary: "{{ $value }} failing nodes stay in service, because too many are out already."
- alert: HealerStopped
  needs: health_check
  expr: hpcdeploy_healer_up == 0
  for: 2m
  severity: critical
  summary: Healing has stopped, so no node returns to service. `hpcdeploy status` says why.
- alert: NodesUnchecked
  needs: health_check
  expr: hpcdeploy_healing_unchecked_nodes > 0
  for: 5m
  severity: warning
  summary: "{{ $value }} nodes take jobs, and their health checks are not heard of."
- alert: CheckInDoubt
  needs: health_check
  expr: hpcdeploy_healing_doubtful_faults > 0
  for: 1m
  severity: warning
  summary: "{{ $value }} faults may be mistakes of a check, or of the cluster file."
- alert: GpuHot
  needs: gpus
  expr: DCGM_FI_DEV_GPU_TEMP > 87 or hpcdeploy_node_fault{check="gpu.throttle"} == 1
  for: 5m
  severity: warning
  summary: "A GPU of {{ or $labels.host $labels.instance }} is too hot."
- alert: GpuMemoryErrors
  needs: gpus
  expr: >-
    increase(DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS[1h]) > 0 or DCGM_FI_DEV_ROW_REMAP_FAILURE > 0
    or hpcdeploy_node_fault{check="gpu.ecc"} == 1
  severity: critical
  summary: "A GPU of {{ or $labels.host $labels.instance }} has uncorrectable memory errors."
