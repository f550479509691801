# promtool test rules alerts_test.yml. A check without exp_alerts expects silence.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: Only a rank that stays slow is named
    interval: 30s
    input_series:
      - series: 'elastic_comm_straggler{training_job="j", rank="0", host="a"}'
        values: 0 1 0 0 0 0
      - series: 'elastic_comm_straggler{training_job="j", rank="1", host="b"}'
        values: 0 1 1 1 0 0
    alert_rule_test:
      - eval_time: 30s
        alertname: ElasticCommStraggler
      - eval_time: 1m
        alertname: ElasticCommStraggler
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j, rank: "1", host: b}
            exp_annotations:
              summary: "Job j: rank 1 on b is a straggler"
              runbook: Check that host's clocks, other load and data loader. If it lasts, evict the rank.
      - eval_time: 2m
        alertname: ElasticCommStraggler

  - name: A slow link is named by both ends
    interval: 30s
    input_series:
      - series: 'elastic_comm_slow_link_bytes_per_second{training_job="j", source_rank="0", source_host="a", rank="1", host="b"}'
        values: 12000000x2 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: ElasticCommSlowLink
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j, source_rank: "0", source_host: a, rank: "1", host: b}
            exp_annotations:
              summary: "Job j: the link from a to b carries 12MB/s"
              runbook: Check the port's speed and error counters on the host that all slow links share.
      - eval_time: 2m
        alertname: ElasticCommSlowLink

  - name: A stall counts after a minute, with a culprit or without
    interval: 30s
    input_series:
      - series: 'elastic_comm_stall_seconds{training_job="j", rank="2", host="c"}'
        values: 0+30x4
      - series: 'elastic_comm_stall_seconds{training_job="k"}'
        values: 0+30x4
    alert_rule_test:
      - eval_time: 1m
        alertname: ElasticCommStalled
      - eval_time: 90s
        alertname: ElasticCommStalled
        exp_alerts:
          - exp_labels: {severity: critical, training_job: j, rank: "2", host: c}
            exp_annotations:
              summary: "Job j has waited 1m 30s for rank 2 on c"
              runbook: Run elastic-comm dump, and read the first stack. Then evict that rank.
          - exp_labels: {severity: critical, training_job: k}
            exp_annotations:
              summary: "Job k has waited 1m 30s"
              runbook: Run elastic-comm dump, and read the first stack. Then evict that rank.

  - name: A loss is news for five minutes, and an eviction is none
    interval: 30s
    input_series:
      - series: 'elastic_comm_member_lost_timestamp_seconds{training_job="j", rank="3", host="d", cause="died"}'
        values: _ 20x19
      - series: 'elastic_comm_member_lost_timestamp_seconds{training_job="j", rank="1", host="b", cause="evicted"}'
        values: _ 20x19
    alert_rule_test:
      - eval_time: 30s
        alertname: ElasticCommMemberLost
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j, rank: "3", host: d, cause: died}
            exp_annotations:
              summary: "Job j lost rank 3 on d (died)"
              runbook: The job goes on. Read that worker's log and its host's dmesg, and see that a replacement joins.
      - eval_time: 6m
        alertname: ElasticCommMemberLost

  - name: Failures of any cause add up by host, and old ones do not count
    interval: 30s
    input_series:
      - series: 'elastic_comm_failures_total{training_job="j", host="a", cause="died"}'
        values: _ 1 2x80
      - series: 'elastic_comm_failures_total{training_job="j", host="a", cause="silent"}'
        values: _ _ _ 1x80
      - series: 'elastic_comm_failures_total{training_job="j", host="b", cause="died"}'
        values: _ 2x80
    alert_rule_test:
      - eval_time: 1m
        alertname: ElasticCommHostKeepsFailing
      - eval_time: 2m
        alertname: ElasticCommHostKeepsFailing
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j, host: a}
            exp_annotations:
              summary: "Job j: 3 failures on a in 30 minutes"
              runbook: Drain the host and run elastic-comm doctor on it.
      - eval_time: 35m
        alertname: ElasticCommHostKeepsFailing

  - name: A job below its minimum, but not one that is over
    interval: 30s
    input_series:
      - series: 'elastic_comm_size{training_job="j"}'
        values: 4 2x5
      - series: 'elastic_comm_min_size{training_job="j"}'
        values: 3x6
      - series: 'elastic_comm_size{training_job="over"}'
        values: 0x6
      - series: 'elastic_comm_min_size{training_job="over"}'
        values: 0x6
    alert_rule_test:
      - eval_time: 1m
        alertname: ElasticCommBelowMinSize
      - eval_time: 2m
        alertname: ElasticCommBelowMinSize
        exp_alerts:
          - exp_labels: {severity: critical, training_job: j}
            exp_annotations:
              summary: "Job j waits for workers: 2 are left"
              runbook: Start more workers under the same job name; the survivors still hold the state.

  - name: Goodput that stays low
    interval: 30s
    input_series:
      # Five minutes lost, and five of training, in turn.
      - series: 'elastic_comm_step_seconds_sum{training_job="j", member="m"}'
        values: 0x10 30+30x9 300x9 330+30x9
      - series: 'elastic_comm_lost_seconds_total{training_job="j", member="m", phase="regroup"}'
        values: 0+30x10 300x9 330+30x9 600x9
      - series: 'elastic_comm_step_seconds_sum{training_job="k", member="n"}'
        values: 0+29x40
      - series: 'elastic_comm_lost_seconds_total{training_job="k", member="n", phase="regroup"}'
        values: 0+1x40
    alert_rule_test:
      - eval_time: 5m
        alertname: ElasticCommLowGoodput
      - eval_time: 17m30s
        alertname: ElasticCommLowGoodput
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j}
            exp_annotations:
              summary: "Job j spends only 50% of its time in committed steps"
              runbook: The events in elastic-comm status give the cause of each change.

  - name: A failover is no alarm; standbys alone, or no replica at all, are
    interval: 30s
    input_series:
      - series: 'elastic_comm_controller_leader{instance="a"}'
        values: 1 1 0x7 stale
      - series: 'elastic_comm_controller_leader{instance="b"}'
        values: 0 0 0 1 1 0x4 stale
    alert_rule_test:
      - eval_time: 2m
        alertname: ElasticCommNoLeader
      - eval_time: 4m
        alertname: ElasticCommNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No elastic-comm controller leads"
              runbook: Jobs train on, but cannot recover or grow. Check the controllers' logs, and etcd's quorum.
      - eval_time: 7m
        alertname: ElasticCommNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No elastic-comm controller leads"
              runbook: Jobs train on, but cannot recover or grow. Check the controllers' logs, and etcd's quorum.

  - name: A store that fails, but not one that failed once
    interval: 30s
    input_series:
      - series: 'elastic_comm_store_errors_total'
        values: 0 1x10 1+20x10
    alert_rule_test:
      - eval_time: 4m
        alertname: ElasticCommStoreFailing
      - eval_time: 10m
        alertname: ElasticCommStoreFailing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The elastic-comm controller cannot write to its store"
              runbook: Recoveries wait for it. Check etcd's quorum, disk and quota.

  - name: A slow store
    interval: 30s
    input_series:
      - series: 'elastic_comm_store_seconds_sum{training_job="j"}'
        values: 0+0.5x20
      - series: 'elastic_comm_store_seconds_count{training_job="j"}'
        values: 0+1x20
    alert_rule_test:
      - eval_time: 2m
        alertname: ElasticCommStoreSlow
      - eval_time: 8m
        alertname: ElasticCommStoreSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A write to the elastic-comm store takes 500ms"
              runbook: Each recovery takes that much longer. Give etcd a disk of its own.
