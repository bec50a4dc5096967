apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: obsrt
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      obsrt/scrape: "true"
  podMetricsEndpoints:
    - port: obsrt
      interval: 15s
      relabelings:
        - targetLabel: job
          replacement: obsrt
