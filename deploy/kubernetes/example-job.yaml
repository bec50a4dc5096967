# What a workload needs in order to be scraped. It is not part of the kustomize base.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      labels:
        obsrt/scrape: "true"
    spec:
      restartPolicy: Never
      enableServiceLinks: false  # a service named obsrt would set OBSRT_PORT
      containers:
        - name: train
          image: your-image
          command: [obsrt, run, train.py]
          env:
            - name: OBSRT_HOST
              value: 0.0.0.0  # Prometheus cannot reach the default, which is loopback
          ports:
            - name: obsrt
              containerPort: 9494
