apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs:
      # The name of your kube-prometheus-stack release, which ignores monitors and rules without it.
      release: kube-prometheus-stack

resources:
  - podmonitor.yaml
  - prometheusrule.yaml
  - ../../dashboards
