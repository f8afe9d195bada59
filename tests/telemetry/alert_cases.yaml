# For `promtool test rules`. Each value of a series is one minute.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: A dead worker is named once, however many processes report it, until it is back
    interval: 1m
    input_series:
      - {series: 'corral_worker_status{instance="a", worker="w1", role="regular", pool="chat", status="not_ready"}', values: 1x10 stale}
      - {series: 'corral_worker_status{instance="b", worker="w1", role="regular", pool="chat", status="not_ready"}', values: 1x10 stale}
      - {series: 'corral_worker_status{instance="a", worker="w2", role="regular", pool="chat", status="ready"}', values: 1x20}
      - {series: 'corral_worker_status{instance="a", worker="w3", role="regular", pool="chat", status="drained"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: CorralWorkersDown}
      - eval_time: 6m
        alertname: CorralWorkersDown
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1, role: regular, pool: chat, status: not_ready}
            exp_annotations: {summary: "w1 has the status not_ready. `corral workers` says why"}
      - {eval_time: 12m, alertname: CorralWorkersDown}

  - name: A stuck drain fires for hours, across a restart of the job runner, and clears when it ends
    interval: 1m
    input_series:
      - {series: 'corral_worker_drain_stuck{instance="a", worker="w1", role="regular", pool="chat"}', values: 1x30 stale}
      - {series: 'corral_worker_drain_stuck{instance="b", worker="w1", role="regular", pool="chat"}', values: _x32 1x148 stale}
      - {series: 'corral_worker_status{worker="w1", role="regular", pool="chat", status="draining"}', values: 1x180 stale}
      - {series: 'corral_worker_status{worker="w2", role="regular", pool="chat", status="draining"}', values: 1x30 stale}
    alert_rule_test:
      - {eval_time: 2m, alertname: CorralDrainStuck}
      - &stuck
        eval_time: 4m
        alertname: CorralDrainStuck
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1, role: regular, pool: chat}
            exp_annotations: {summary: "w1 is still draining after its job ended, and is not safe to stop"}
      - {<<: *stuck, eval_time: 31m}
      - {<<: *stuck, eval_time: 33m}
      - {<<: *stuck, eval_time: 3h}
      - {eval_time: 3h4m, alertname: CorralDrainStuck}
      - {eval_time: 30m, alertname: CorralDrainSlow}
      - eval_time: 61m
        alertname: CorralDrainSlow
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1, role: regular, pool: chat}
            exp_annotations: {summary: "w1 has been draining for over an hour"}

  - name: Of a failing, a sound and an idle worker, the first is named
    interval: 1m
    input_series:
      - {series: 'corral_legs_total{worker="w1", role="regular"}', values: 0+100x20}
      - {series: 'corral_leg_faults_total{worker="w1", role="regular"}', values: 0+25x20}
      - {series: 'corral_legs_total{worker="w2", role="regular"}', values: 0+100x20}
      - {series: 'corral_leg_faults_total{worker="w2", role="regular"}', values: 0+1x20}
      - {series: 'corral_legs_total{worker="w3", role="regular"}', values: 5x20}
      - {series: 'corral_leg_faults_total{worker="w3", role="regular"}', values: 5x20}
      - {series: 'corral_circuit_state{worker="w1", role="regular"}', values: 2x20}
      - {series: 'corral_circuit_state{worker="w2", role="regular"}', values: 0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: CorralWorkerFailing
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1, role: regular}
            exp_annotations: {summary: "25% of the calls to w1 fail"}
      - eval_time: 15m
        alertname: CorralCircuitOpen
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1}
            exp_annotations: {summary: "The circuit of w1 has not closed since its requests began to fail"}

  - name: A worker is slow only beside a busy peer of its model and role
    interval: 1m
    input_series:
      - {series: 'corral_legs_answered_total{worker="slow", role="regular", model="m"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="slow", role="regular", model="m"}', values: 0+40x30}
      - {series: 'corral_legs_answered_total{worker="usual", role="regular", model="m"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="usual", role="regular", model="m"}', values: 0+5x30}
      - {series: 'corral_legs_answered_total{worker="older", role="regular", model="m"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="older", role="regular", model="m"}', values: 0+20x30}
      - {series: 'corral_legs_answered_total{worker="seldom used", role="regular", model="m"}', values: 0+1x30}
      - {series: 'corral_leg_wait_seconds_total{worker="seldom used", role="regular", model="m"}', values: 0+0.01x30}
      - {series: 'corral_legs_answered_total{worker="other role", role="decode", model="m"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="other role", role="decode", model="m"}', values: 0+90x30}
      - {series: 'corral_legs_answered_total{worker="other model", role="regular", model="big"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="other model", role="regular", model="big"}', values: 0+90x30}
      - {series: 'corral_legs_answered_total{worker="quick", role="regular", model="tiny"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="quick", role="regular", model="tiny"}', values: 0+2x30}
      - {series: 'corral_legs_answered_total{worker="quicker", role="regular", model="tiny"}', values: 0+10x30}
      - {series: 'corral_leg_wait_seconds_total{worker="quicker", role="regular", model="tiny"}', values: 0+0.1x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: CorralWorkerSlow
        exp_alerts:
          - exp_labels: {severity: warning, worker: slow, role: regular, model: m}
            exp_annotations: {summary: "slow takes 4s to begin a response, far longer than its peers"}

  - name: A failed check names its worker, and is critical if the worker still serves
    interval: 1m
    input_series:
      - {series: 'corral_worker_failing_check{worker="w1", model="m", check="sum", quarantined="true"}', values: 1x5}
      - {series: 'corral_worker_failing_check{worker="w2", model="n", check="sum", quarantined="false"}', values: 1x5}
    alert_rule_test:
      - eval_time: 2m
        alertname: CorralWorkerQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, worker: w1, model: m, check: sum}
            exp_annotations: {summary: "w1 is quarantined: it fails the check sum of m"}
      - eval_time: 2m
        alertname: CorralCheckFailing
        exp_alerts:
          - exp_labels: {severity: critical, worker: w2, model: n, check: sum}
            exp_annotations: {summary: "w2 fails the check sum of n, and still gets requests"}

  - name: Every other rule fires for the instance or the model in trouble, and for no other
    interval: 1m
    input_series:
      - {series: 'up{job="corral", instance="bad"}', values: 0x70}
      - {series: 'up{job="corral", instance="good"}', values: 1x70}
      - {series: 'up{job="node", instance="good"}', values: 0x70}
      - {series: 'corral_model_ready{model="bad"}', values: 0x70}
      - {series: 'corral_model_ready{model="good"}', values: 1x70}
      - {series: 'corral_model_ready{model="gone"}', values: 1x55 stale}
      - {series: 'corral_requests_total{model="bad", status="503"}', values: 0+10x70}
      - {series: 'corral_requests_total{model="bad", status="200"}', values: 0+90x70}
      - {series: 'corral_requests_total{model="good", status="400"}', values: 0+90x70}
      - {series: 'corral_time_to_first_token_seconds_bucket{model="bad", le="1"}', values: 0x70}
      - {series: 'corral_time_to_first_token_seconds_bucket{model="bad", le="10"}', values: 0+10x70}
      - {series: 'corral_time_to_first_token_seconds_bucket{model="bad", le="+Inf"}', values: 0+10x70}
      - {series: 'corral_time_to_first_token_seconds_bucket{model="good", le="1"}', values: 0+10x70}
      - {series: 'corral_time_to_first_token_seconds_bucket{model="good", le="+Inf"}', values: 0+10x70}
      - {series: 'corral_requests_queued{instance="bad"}', values: 3x70}
      - {series: 'corral_requests_queued{instance="good"}', values: 0x70}
      - {series: 'corral_jobs_awaiting_approval', values: 1x70}
      - {series: 'corral_notification_backlog{receiver="bad"}', values: 7x70}
      - {series: 'corral_notification_backlog{receiver="good"}', values: 0x70}
      - {series: 'corral_jobs_total{workflow="bad", state="failed"}', values: 0x60 1x9}
      - {series: 'corral_jobs_total{workflow="good", state="failed"}', values: 0x10 1x59}
      - {series: 'corral_snapshot_age_seconds{instance="bad"}', values: 0+60x70}
      - {series: 'corral_snapshot_age_seconds{instance="good"}', values: 0.5x70}
      - {series: 'corral_database_up{instance="bad"}', values: 0x70}
      - {series: 'corral_database_up{instance="good"}', values: 1x70}
      - {series: 'corral_discovery_problems{scope="pod"}', values: 1x70}
      - {series: 'corral_discovery_problems{scope="cluster"}', values: 0x70}
      - {series: 'corral_worker_waiting_requests{instance="bad"}', values: 40x70}
      - {series: 'corral_worker_waiting_requests{instance="good"}', values: 4x70}
    promql_expr_test:
      - expr: count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {value: 1, labels: '{alertname="CorralTargetDown", instance="bad"}'}
          - {value: 1, labels: '{alertname="CorralModelNotReady", model="bad"}'}
          - {value: 1, labels: '{alertname="CorralModelGone", model="gone"}'}
          - {value: 1, labels: '{alertname="CorralRequestsFailing", model="bad"}'}
          - {value: 1, labels: '{alertname="CorralFirstTokenSlow", model="bad"}'}
          - {value: 1, labels: '{alertname="CorralRequestsQueued", instance="bad"}'}
          - {value: 1, labels: '{alertname="CorralApprovalWaiting"}'}
          - {value: 1, labels: '{alertname="CorralNotificationsHeldUp", receiver="bad"}'}
          - {value: 1, labels: '{alertname="CorralJobsFailing", workflow="bad"}'}
          - {value: 1, labels: '{alertname="CorralSnapshotStale", instance="bad"}'}
          - {value: 1, labels: '{alertname="CorralDatabaseDown", instance="bad"}'}
          - {value: 1, labels: '{alertname="CorralDiscoveryProblem", scope="pod"}'}
          - {value: 1, labels: '{alertname="CorralWorkerQueueLong", instance="bad"}'}

  - name: A slow start and a deployment at zero are no alert, and a replica that never comes is
    interval: 1m
    input_series:
      - {series: 'corral_deployment_replicas{deployment="chat", role="regular", state="wanted"}', values: 2x60}
      - {series: 'corral_deployment_replicas{deployment="chat", role="regular", state="ready"}', values: 1x60}
      - {series: 'corral_deployment_replicas{deployment="idle", role="regular", state="wanted"}', values: 0x60}
      - {series: 'corral_deployment_replicas{deployment="idle", role="regular", state="ready"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 20m, alertname: CorralReplicasMissing}
      - eval_time: 40m
        alertname: CorralReplicasMissing
        exp_alerts:
          - exp_labels: {severity: warning, deployment: chat, role: regular}
            exp_annotations: {summary: "chat is short of regular replicas. `corral deployments` says why"}
