# Every process reports the whole cluster, so each rule takes the maximum over them.
# With `names_in_metrics`, an alert on jobs or nodes fires for each that has a series, and once for the pool if any has none.
groups:
  - name: rackward
    rules:
      - alert: RackwardDown
        expr: >-
          absent(rackward_log_sequence)
          or (max by (cluster) (max_over_time(rackward_log_sequence[1d])) unless on (cluster) rackward_log_sequence)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Rackward sends no metrics, so faults may go unrepaired. Read its log and start it again.
          runbook: docs/operate/runbooks.md#rackwarddown
      - alert: RackwardPartMissing
        expr: >-
          (max by (cluster, part) (max_over_time(rackward_part_running[1d])) unless on (cluster, part) rackward_part_running)
          and on (cluster) rackward_log_sequence
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No process runs {{ $labels.part }}. Start `rackward run --config FILE --only {{ $labels.part }}`.
          runbook: docs/operate/runbooks.md#rackwardpartmissing
      - alert: RackwardNatsUnreachable
        expr: min by (cluster) (rackward_nats_connected) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Rackward cannot reach NATS, so it decides nothing. Check the server, then run `rackward doctor`.
          runbook: docs/operate/runbooks.md#rackwardnatsunreachable
      - alert: RackwardBackendSilent
        expr: max by (cluster) (rackward_backend_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The backend does not answer, so nothing is placed. Run `rackward doctor`.
          runbook: docs/operate/runbooks.md#rackwardbackendsilent
      - alert: RackwardBreakerTripped
        expr: max by (cluster, pool) (rackward_pool_breaker_tripped) == 1
        labels: {severity: critical}
        annotations:
          summary: So many nodes failed in pool {{ $labels.pool }} that their jobs are left on them. Find why, then run `rackward resume`.
          runbook: docs/operate/runbooks.md#rackwardbreakertripped
      - alert: RackwardJobDegraded
        expr: >-
          max by (cluster, pool, job_id, job_name) (rackward_job_degraded)
          or (max by (cluster, pool) (rackward_jobs{state="degraded"}) > 0
          unless on (cluster, pool) rackward_pool_unnamed{metric="job_degraded"} == 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if $labels.job_id }}Job {{ printf "%q" $labels.job_name }} (id {{ printf "%q" $labels.job_id }}) lacks a node or a rank. `rackward explain JOB` says why.
            {{- else }}A job in pool {{ $labels.pool }} lacks a node or a rank. `rackward status` says which, and why.{{ end }}
          runbook: docs/operate/runbooks.md#rackwardjobdegraded
      - alert: RackwardRackIncident
        expr: max by (cluster) (rackward_incidents) > 0
        labels: {severity: warning}
        annotations:
          summary: Many nodes of one rack failed together. Run `rackward incidents`, and check that rack's power and switches.
          runbook: docs/operate/runbooks.md#rackwardrackincident
      - alert: RackwardTestBroken
        expr: max by (cluster, pool) (rackward_pool_test_breaker_tripped) == 1
        labels: {severity: warning}
        annotations:
          summary: The node test of pool {{ $labels.pool }} is broken, so nodes return untested. `rackward status` says why.
          runbook: docs/operate/runbooks.md#rackwardtestbroken
      - alert: RackwardProvingStuck
        expr: >-
          max by (cluster, pool, rack, node_name) (rackward_node_stuck)
          or (max by (cluster, pool) (rackward_pool_stuck_nodes) > 0
          unless on (cluster, pool) rackward_pool_unnamed{metric="node_stuck"} == 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.node_name }}Node {{ $labels.node_name }} of rack {{ $labels.rack }} stays out, since no test can prove it. `rackward status` says why.
            {{- else }}Nodes of pool {{ $labels.pool }} stay out, since no test can prove them. `rackward status` says why.{{ end }}
          runbook: docs/operate/runbooks.md#rackwardprovingstuck
      - alert: RackwardNodeQuarantined
        expr: >-
          max by (cluster, pool, rack, node_name) (rackward_node_quarantined)
          or (max by (cluster, pool) (rackward_pool_quarantined_nodes) > 0
          unless on (cluster, pool) rackward_pool_unnamed{metric="node_quarantined"} == 0)
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if $labels.node_name }}Node {{ $labels.node_name }} of rack {{ $labels.rack }} keeps failing. Send the vendor its `rackward node history`.
            {{- else }}A node of pool {{ $labels.pool }} keeps failing. Send the vendor its `rackward node history`.{{ end }}
          runbook: docs/operate/runbooks.md#rackwardnodequarantined
      - alert: RackwardJobStalled
        expr: >-
          max by (cluster, pool, job_id, job_name) (rackward_job_stalled)
          or (max by (cluster, pool) (rackward_jobs{state="stalled"}) > 0
          unless on (cluster, pool) rackward_pool_unnamed{metric="job_stalled"} == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.job_id }}Job {{ printf "%q" $labels.job_name }} (id {{ printf "%q" $labels.job_id }}) holds its nodes and makes no step. Run `rackward explain JOB`.
            {{- else }}A job in pool {{ $labels.pool }} holds its nodes and makes no step. `rackward status` says which.{{ end }}
          runbook: docs/operate/runbooks.md#rackwardjobstalled
      - alert: RackwardGoodputLow
        expr: >-
          max by (cluster, pool) (
          sum without (cause) (increase(rackward_pool_lost_node_seconds_total{cause!="starting"}[6h]))
          / increase(rackward_pool_measured_node_seconds_total[6h])) > 0.2
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs in pool {{ $labels.pool }} lose over a fifth of their time. Run `rackward goodput --by cause`.
          runbook: docs/operate/runbooks.md#rackwardgoodputlow
      - alert: RackwardNoSpares
        expr: max by (cluster, pool, rack) (rackward_rack_spares) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Rack {{ $labels.rack }} has no spare, so its next fault moves a whole slice. Repair and return its failed nodes.
          runbook: docs/operate/runbooks.md#rackwardnospares
      - alert: RackwardFragmented
        expr: max by (cluster, pool) (rackward_pool_fragmentation) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A tenth of pool {{ $labels.pool }} is idle while jobs wait. Run `rackward explain JOB` on a job that waits.
          runbook: docs/operate/runbooks.md#rackwardfragmented
      - alert: RackwardPaused
        expr: max by (cluster, pool) (rackward_pool_paused) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has been paused for hours. If that is not meant, run `rackward resume`.
          runbook: docs/operate/runbooks.md#rackwardpaused
      - alert: RackwardControllerSlow
        expr: >-
          histogram_quantile(0.95, sum by (cluster, controller, le) (rate(rackward_controller_lag_seconds_bucket[10m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decisions of {{ $labels.controller }} take over 5 s. Check its CPU and the disk of NATS.
          runbook: docs/operate/runbooks.md#rackwardcontrollerslow
      - alert: RackwardConflicts
        expr: >-
          sum by (cluster, controller) (rate(rackward_controller_conflicts_total[10m]))
          > 1 + 3 * sum by (cluster, controller) (rate(rackward_controller_decisions_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most writes of {{ $labels.controller }} lose to others. Run fewer copies, or all controllers in one process.
          runbook: docs/operate/runbooks.md#rackwardconflicts
      - alert: RackwardNotificationsFailing
        expr: >-
          max by (cluster, endpoint) (rackward_notifications_waiting) > 0
          and max by (cluster, endpoint) (increase(rackward_notifications_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Endpoint {{ $labels.endpoint }} takes no notifications. Run `rackward doctor --config FILE --notify`.
          runbook: docs/operate/runbooks.md#rackwardnotificationsfailing
      # These need `names_in_metrics`.
      - alert: RackwardJobShrunken
        expr: max by (cluster, pool, job_id, job_name) (rackward_job_missing_nodes)
        for: 4h
        labels: {severity: info}
        annotations:
          summary: Job {{ printf "%q" $labels.job_name }} (id {{ printf "%q" $labels.job_id }}) has run below its full size for hours. Run `rackward explain JOB`.
          runbook: docs/operate/runbooks.md#rackwardjobshrunken
      - alert: RackwardJobWaiting
        expr: max by (cluster, pool, job_id, job_name) (rackward_job_waiting_seconds) > 24 * 3600
        labels: {severity: info}
        annotations:
          summary: Job {{ printf "%q" $labels.job_name }} (id {{ printf "%q" $labels.job_id }}) has waited for over a day. `rackward explain JOB` says why.
          runbook: docs/operate/runbooks.md#rackwardjobwaiting
      - alert: RackwardNodeFailed
        expr: max by (cluster, pool, rack, node_name) (rackward_node_failed)
        for: 4h
        labels: {severity: info}
        annotations:
          summary: Node {{ $labels.node_name }} of rack {{ $labels.rack }} has been failed for hours. Run `rackward node history NODE`.
          runbook: docs/operate/runbooks.md#rackwardnodefailed
