# promtool test rules grafana/rules.test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: One request in twenty fails
    interval: 1m
    input_series:
      - {series: 'decisiond_requests_total{code="200"}', values: 0+95x10}
      - {series: 'decisiond_requests_total{code="503"}', values: 0+5x10}
    alert_rule_test:
      - alertname: DecisiondErrorBudgetBurn
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Requests are failing fast enough to spend a month's error budget in days.}

  - name: Callers' mistakes, and a backend's failures that a front made good
    interval: 1m
    input_series:
      - {series: 'decisiond_requests_total{code="200"}', values: 0+50x10}
      - {series: 'decisiond_requests_total{code="422"}', values: 0+50x10}
      - {series: 'decisiond_requests_total{code="503"}', values: 0+0x10}
      - {series: 'decisiond_requests_total{code="503", component="backend"}', values: 0+50x10}
    alert_rule_test:
      - alertname: DecisiondErrorBudgetBurn
        eval_time: 10m
        exp_alerts: []

  - name: The last gateway goes
    interval: 1m
    input_series:
      - {series: 'decisiond_config_reload_failed', values: 0 0 stale}
    alert_rule_test:
      - alertname: DecisiondDown
        eval_time: 3m
        exp_alerts: []
      - alertname: DecisiondDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No gateway can be scraped.}

  - name: Both workers are down
    interval: 1m
    input_series:
      - {series: 'decisiond_worker_state{model="d1", state="ready", worker="0"}', values: 0+0x5}
      - {series: 'decisiond_worker_state{model="d1", state="ready", worker="1"}', values: 0+0x5}
      - {series: 'decisiond_model_loaded{model="d1"}', values: 1+0x5}
    alert_rule_test:
      - alertname: DecisiondNoReadyWorker
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, model: d1}
            exp_annotations: {summary: Model d1 has no ready worker.}

  - name: One worker is left, and another model is not loaded
    interval: 1m
    input_series:
      - {series: 'decisiond_worker_state{model="d1", state="ready", worker="0"}', values: 0+0x5}
      - {series: 'decisiond_worker_state{model="d1", state="ready", worker="1"}', values: 1+0x5}
      - {series: 'decisiond_model_loaded{model="d1"}', values: 1+0x5}
      - {series: 'decisiond_worker_state{model="laya", state="ready"}', values: 0+0x5}
      - {series: 'decisiond_model_loaded{model="laya"}', values: 0+0x5}
    alert_rule_test:
      - alertname: DecisiondNoReadyWorker
        eval_time: 5m
        exp_alerts: []

  - name: Every front's breaker is open
    interval: 1m
    input_series:
      - {series: 'decisiond_breaker_open{model="d1", instance="a"}', values: 1+0x8}
      - {series: 'decisiond_breaker_open{model="d1", instance="b"}', values: 1+0x8}
    alert_rule_test:
      - alertname: DecisiondModelUnreachable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model: d1}
            exp_annotations: {summary: No gateway can reach model d1.}

  - name: One front's breaker is open
    interval: 1m
    input_series:
      - {series: 'decisiond_breaker_open{model="d1", instance="a"}', values: 1+0x8}
      - {series: 'decisiond_breaker_open{model="d1", instance="b"}', values: 0+0x8}
    alert_rule_test:
      - alertname: DecisiondModelUnreachable
        eval_time: 8m
        exp_alerts: []

  - name: A crash every minute
    interval: 1m
    input_series:
      - {series: 'decisiond_worker_restarts_total{model="d1", reason="crashed"}', values: 0+1x10}
    alert_rule_test:
      - alertname: DecisiondWorkerRestartLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: d1}
            exp_annotations: {summary: Workers of d1 keep being replaced.}

  - name: One crash, and new weights
    interval: 1m
    input_series:
      - {series: 'decisiond_worker_restarts_total{model="d1", reason="crashed"}', values: 0 0 1+0x8}
      - {series: 'decisiond_worker_restarts_total{model="d1", reason="outdated"}', values: 0+1x10}
    alert_rule_test:
      - alertname: DecisiondWorkerRestartLoop
        eval_time: 10m
        exp_alerts: []

  - name: The queue stays nine tenths full
    interval: 1m
    input_series:
      - {series: 'decisiond_queue_fill{model="d1"}', values: 0.9+0x10}
    alert_rule_test:
      - alertname: DecisiondQueueSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: d1}
            exp_annotations: {summary: A queue of d1 is nearly full.}

  - name: A burst fills the queue
    interval: 1m
    input_series:
      - {series: 'decisiond_queue_fill{model="d1"}', values: 0+0x8 1 1}
    alert_rule_test:
      - alertname: DecisiondQueueSaturated
        eval_time: 10m
        exp_alerts: []

  - name: Half of a route's requests fall back
    interval: 1m
    input_series:
      - {series: 'decisiond_route_answers_total{route="triage"}', values: 0+100x30}
      - {series: 'decisiond_fallbacks_total{route="triage", reason="unavailable"}', values: 0+50x30}
    alert_rule_test:
      - alertname: DecisiondSustainedFallback
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, route: triage}
            exp_annotations: {summary: Route triage keeps falling back.}

  - name: A short outage, and requests that the first target is not made for
    interval: 1m
    input_series:
      - {series: 'decisiond_route_answers_total{route="triage"}', values: 0+100x30}
      - {series: 'decisiond_fallbacks_total{route="triage", reason="unavailable"}', values: 0+50x3 150+0x26}
      - {series: 'decisiond_fallbacks_total{route="triage", reason="cannot_take"}', values: 0+50x30}
    alert_rule_test:
      - alertname: DecisiondSustainedFallback
        eval_time: 20m
        exp_alerts: []

  - name: A probe fails once
    interval: 1m
    input_series:
      - {series: 'decisiond_worker_restarts_total{model="d1", reason="probe_failed"}', values: 0 0 1+0x3}
    alert_rule_test:
      - alertname: DecisiondProbeFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, model: d1}
            exp_annotations: {summary: A worker of d1 gave a wrong answer to its probe.}

  - name: A worker is killed
    interval: 1m
    input_series:
      - {series: 'decisiond_worker_restarts_total{model="d1", reason="probe_failed"}', values: 0+0x5}
      - {series: 'decisiond_worker_restarts_total{model="d1", reason="killed"}', values: 0 0 1+0x3}
    alert_rule_test:
      - alertname: DecisiondProbeFailed
        eval_time: 5m
        exp_alerts: []

  - name: Confidence falls from 0.8 to 0.5
    interval: 5m
    input_series:
      - {series: 'decisiond_confidence_sum{model="d1"}', values: 0+80x60 4850+50x30}
      - {series: 'decisiond_confidence_count{model="d1"}', values: 0+100x91}
    alert_rule_test:
      - alertname: DecisiondConfidenceDrift
        eval_time: 7h
        exp_alerts:
          - exp_labels: {severity: warning, model: d1}
            exp_annotations: {summary: The confidence of d1 has moved from the last day's.}

  - name: It falls as far, over too few answers to tell
    interval: 5m
    input_series:
      - {series: 'decisiond_confidence_sum{model="d1"}', values: 0+0.8x60 48.5+0.5x30}
      - {series: 'decisiond_confidence_count{model="d1"}', values: 0+1x91}
    alert_rule_test:
      - alertname: DecisiondConfidenceDrift
        eval_time: 7h
        exp_alerts: []

  - name: 46 of 50 dollars are spent
    interval: 1m
    input_series:
      - {series: 'decisiond_budget_usd{tenant="support"}', values: 50 50}
      - {series: 'decisiond_budget_spent_usd{tenant="support"}', values: 46 46}
    alert_rule_test:
      - alertname: DecisiondBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: support}
            exp_annotations: {summary: Tenant support has spent over 90% of its budget.}

  - name: Two gateways each see the same 30 of 50
    interval: 1m
    input_series:
      - {series: 'decisiond_budget_usd{tenant="support", instance="a"}', values: 50 50}
      - {series: 'decisiond_budget_usd{tenant="support", instance="b"}', values: 50 50}
      - {series: 'decisiond_budget_spent_usd{tenant="support", instance="a"}', values: 30 30}
      - {series: 'decisiond_budget_spent_usd{tenant="support", instance="b"}', values: 30 30}
    alert_rule_test:
      - alertname: DecisiondBudgetNearlySpent
        eval_time: 1m
        exp_alerts: []

  - name: A reload stays failed
    interval: 1m
    input_series:
      - {series: 'decisiond_config_reload_failed', values: 1+0x8}
    alert_rule_test:
      - alertname: DecisiondReloadFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A gateway is running an older configuration than its file.}

  - name: A failed reload is put right
    interval: 1m
    input_series:
      - {series: 'decisiond_config_reload_failed', values: 1 1 1 0+0x5}
    alert_rule_test:
      - alertname: DecisiondReloadFailed
        eval_time: 8m
        exp_alerts: []
