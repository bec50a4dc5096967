apiVersion: 1
providers:
  - name: obsrt
    folder: obsrt
    type: file
    options:
      path: /etc/obsrt/dashboards
