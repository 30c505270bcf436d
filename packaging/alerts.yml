# Prometheus rules for Trumpet's own health. Name this file under `rule_files`.
groups:
  - name: trumpet
    rules:
      - alert: TrumpetControllerGone
        expr: absent(trumpet_history_failing)
        for: 2m
        annotations:
          summary: No controller is being scraped.
      - alert: TrumpetHostDown
        expr: trumpet_host_up == 0
        for: 1m
        annotations:
          summary: "{{ $labels.host }} does not report. Start its monitor, or run tem forget."
      - alert: TrumpetEventBlind
        expr: trumpet_blind > 0
        for: 1m
        annotations:
          summary: 'Packets are missing on {{ or $labels.host "the controller" }} (cause: {{ $labels.cause }}), so {{ $value }} events may fail to fire.'
      - alert: TrumpetMissesPackets
        expr: rate(trumpet_skipped_packets_total{reason=~"missed|shed|backlog|clock"}[5m]) > 0
        for: 5m
        annotations:
          summary: "A monitor leaves packets unmeasured ({{ $labels.reason }})."
      - alert: TrumpetCoresBusy
        expr: rate(trumpet_busy_seconds_total[5m]) / trumpet_cores > 0.8
        for: 10m
        annotations:
          summary: Monitoring takes most of its cores' time.
      - alert: TrumpetClockOff
        expr: abs(trumpet_clock_error_seconds) > 0.001
        for: 10m
        annotations:
          summary: "The clock of {{ $labels.host }} is more than 1 ms off."
      - alert: TrumpetReportsLate
        expr: trumpet_report_delay_seconds > 0.5
        for: 5m
        annotations:
          summary: "The windows of {{ $labels.host }} arrive late."
      - alert: TrumpetHistoryFailing
        expr: trumpet_history_failing == 1 or increase(trumpet_history_lost_total[5m]) > 0
        for: 2m
        annotations:
          summary: The history's database does not keep up.
      - alert: TrumpetHookFailing
        expr: rate(trumpet_hook_failures_total[2m]) > 0 and trumpet_hook_queue_length > 0
        for: 2m
        annotations:
          summary: "The hook {{ $labels.hook }} keeps failing, and notifications wait for it."
      - alert: TrumpetHookDropping
        expr: increase(trumpet_hook_drops_total[10m]) > 0
        annotations:
          summary: "Notifications for the hook {{ $labels.hook }} were dropped."
