# For `promtool test rules`. Each alert fires for the server at fault, for no other, and not early.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server that is down, beside one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="manyrail",instance="bad"}', values: 0x20}
      - {series: 'up{job="manyrail",instance="good"}', values: 1 1 1 1 0 0 1}
      - {series: 'up{job="other",instance="other"}', values: 0x20}
    alert_rule_test:
      - {alertname: ManyrailDown, eval_time: 1m, exp_alerts: []}
      - alertname: ManyrailDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: manyrail, instance: bad, severity: critical}
            exp_annotations:
              summary: The server cannot be scraped. Read its log.

  - name: no server is configured
    interval: 1m
    input_series:
      - {series: 'up{job="other",instance="other"}', values: 1x20}
    alert_rule_test:
      - {alertname: ManyrailDown, eval_time: 1m, exp_alerts: []}
      - alertname: ManyrailDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: manyrail, severity: critical}
            exp_annotations:
              summary: The server cannot be scraped. Read its log.

  - name: a lost replica, beside one that lives
    interval: 1m
    input_series:
      - {series: 'vllm:replica_up{instance="bad",engine="0"}', values: 1x20}
      - {series: 'vllm:replica_up{instance="bad",engine="1"}', values: 1 1 1 0x17}
    alert_rule_test:
      - {alertname: ManyrailReplicaDown, eval_time: 2m, exp_alerts: []}
      - alertname: ManyrailReplicaDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, engine: "1", severity: critical}
            exp_annotations:
              summary: Replica 1 is lost. Read the log, and restart the server.

  - name: a stalled server, beside an idle one and a busy one
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{instance="bad"}', values: 3x20}
      - {series: 'vllm:num_requests_waiting{instance="bad"}', values: 0x20}
      - {series: 'vllm:generation_tokens_total{instance="bad"}', values: 50x20}
      - {series: 'vllm:prompt_tokens_total{instance="bad"}', values: 7x20}
      - {series: 'vllm:num_requests_running{instance="idle"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{instance="idle"}', values: 0x20}
      - {series: 'vllm:generation_tokens_total{instance="idle"}', values: 50x20}
      - {series: 'vllm:prompt_tokens_total{instance="idle"}', values: 7x20}
      - {series: 'vllm:num_requests_running{instance="busy"}', values: 3x20}
      - {series: 'vllm:num_requests_waiting{instance="busy"}', values: 9x20}
      - {series: 'vllm:generation_tokens_total{instance="busy"}', values: 0+50x20}
      - {series: 'vllm:prompt_tokens_total{instance="busy"}', values: 7x20}
    alert_rule_test:
      - {alertname: ManyrailStalled, eval_time: 4m, exp_alerts: []}
      - alertname: ManyrailStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: Requests are held, but no token comes. Check /health, and restart the server.

  - name: errors count, and hang-ups do not
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{instance="bad",finished_reason="stop"}', values: 0+9x20}
      - {series: 'vllm:request_success_total{instance="bad",finished_reason="error"}', values: 0+1x20}
      - {series: 'vllm:request_success_total{instance="bad",finished_reason="abort"}', values: 0+990x20}
      - {series: 'vllm:request_success_total{instance="good",finished_reason="stop"}', values: 0+999x20}
      - {series: 'vllm:request_success_total{instance="good",finished_reason="error"}', values: 0+1x20}
      - {series: 'vllm:request_success_total{instance="good",finished_reason="abort"}', values: 0+500x20}
      - {series: 'vllm:request_success_total{instance="idle",finished_reason="stop"}', values: 0+0x20}
      - {series: 'vllm:request_success_total{instance="idle",finished_reason="error"}', values: 0+0x20}
    alert_rule_test:
      - {alertname: ManyrailRequestsFailing, eval_time: 4m, exp_alerts: []}
      - alertname: ManyrailRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: 10% of sequences fail in the engine. Read its log.

  - name: a long queue, beside a short one
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{instance="bad"}', values: 8x20}
      - {series: 'vllm:num_requests_waiting{instance="bad"}', values: 40x20}
      - {series: 'vllm:num_requests_running{instance="good"}', values: 8x20}
      - {series: 'vllm:num_requests_waiting{instance="good"}', values: 4x20}
    alert_rule_test:
      - {alertname: ManyrailQueueBacklog, eval_time: 9m, exp_alerts: []}
      - alertname: ManyrailQueueBacklog
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: 40 sequences wait, more than are running. Add a replica.

  - name: a full cache, beside one with room
    interval: 1m
    input_series:
      - {series: 'vllm:kv_cache_usage_perc{instance="bad"}', values: 0.95x20}
      - {series: 'vllm:kv_cache_usage_perc{instance="good"}', values: 0.85x20}
    alert_rule_test:
      - {alertname: ManyrailCacheNearlyFull, eval_time: 9m, exp_alerts: []}
      - alertname: ManyrailCacheNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The KV cache is 95% full. Give it more memory.

  - name: preemptions now, beside many in the past
    interval: 1m
    input_series:
      - {series: 'vllm:num_preemptions_total{instance="bad"}', values: 0+3x20}
      - {series: 'vllm:num_preemptions_total{instance="good"}', values: 900x20}
    alert_rule_test:
      - {alertname: ManyrailPreempting, eval_time: 9m, exp_alerts: []}
      - alertname: ManyrailPreempting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Sequences keep losing their blocks. Enlarge the cache, or lower --max-num-seqs.

  - name: one first token in 10 is slow, beside one in 100
    interval: 1m
    input_series:
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="bad",le="4.0"}', values: 0+90x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="bad",le="6.0"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="good",le="4.0"}', values: 0+99x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="good",le="6.0"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: ManyrailSlowFirstToken, eval_time: 9m, exp_alerts: []}
      - alertname: ManyrailSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The 95th percentile of time to first token is over 4 s. Compare queue and prefill time.

  - name: one token in 10 is slow, beside one in 100
    interval: 1m
    input_series:
      - {series: 'vllm:inter_token_latency_seconds_bucket{instance="bad",le="0.25"}', values: 0+90x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{instance="bad",le="0.4"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{instance="good",le="0.25"}', values: 0+99x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{instance="good",le="0.4"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: ManyrailSlowTokens, eval_time: 9m, exp_alerts: []}
      - alertname: ManyrailSlowTokens
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The 95th percentile of time between tokens is over 250 ms. Lower --max-num-batched-tokens.
