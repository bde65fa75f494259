# These three are required, though cpuHosts can stand for tpu. docs/gke.md has the whole procedure.
tpu: "" # CHIP:TOPOLOGY, as v6e:4x4, for v5e, v5p, v6e or v7x
model: "" # a Hugging Face name, gs://BUCKET/FOLDER, or a folder in `volumes`
image: "" # built from the Dockerfile

replicas: 1 # slices, each with a front-end pod of its own
cpuHosts: 0 # in each replica, on ordinary nodes, in place of a TPU slice. See cpu.yaml
chipsPerHost: 0 # 0: the usual. A 2x4 is one host of 8, or with 4 here two hosts
spareSlots: 0 # for copies of busy experts
extraArgs: [] # for `moe-cluster serve`, as [--quantize, fp8]
startTimeout: 900 # seconds to wait for a slice, and then for any progress
drainTimeout: 30 # seconds that a stopping front-end gives the calls in flight

# Compiled programs and timings, for all hosts. With neither of these each pod has its own, which ends with it.
cache:
  bucket: "" # a name, without gs://
  claim: "" # or a ReadWriteMany PersistentVolumeClaim

# For weights and adapters, as in a pod's spec. The front-ends and the hosts all get them.
volumes: [] # as [{name: weights, persistentVolumeClaim: {claimName: weights}}]
volumeMounts: [] # as [{name: weights, mountPath: /weights, readOnly: true}]

huggingFace:
  secret: "" # with the key `token`, for gated and private models

tokens:
  secret: "" # with the keys `token`, `admin-token` and `ray-token`. By default RELEASE-tokens, made at random

tls:
  secret: "" # with the keys `tls.crt` and `tls.key`. By default RELEASE-tls, which the chart makes
  mutual: false # also require a client certificate, signed by the Secret's `ca.crt`
  plaintextRows: false # rows travel unencrypted, which feeds more of a slice. Tokens never do
  insecure: false # no TLS at all, as behind a service mesh that has its own

service:
  type: ClusterIP
  port: 50051
  annotations: {}

serviceAccount:
  annotations: {}

imagePullSecrets: [] # names

networkPolicy:
  enabled: true
  clients: # who may reach the front-ends and the hosts' ingress: by default, the release's namespace
    - podSelector: {}
  scrapers: # who may reach the metrics port
    - namespaceSelector:
        matchExpressions:
          - key: kubernetes.io/metadata.name
            operator: In
            values: [gmp-system, gke-gmp-system, monitoring]

monitoring:
  kind: auto # google, operator or none. auto: the Prometheus Operator if the cluster has it, else Google's if it has that
  interval: 15s
  labels: {} # by which the Prometheus Operator picks monitors and rules, as {release: prometheus}
  alerts: true
  dashboard: true # a ConfigMap for Grafana's sidecar

# Each kind of pod takes the same settings. `securityContext` is laid over the container's.
frontEnd:
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {memory: 8Gi}
  sharedMemory: 1Gi
  env: []
  nodeSelector: {}
  tolerations: []
  securityContext: {}

head:
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}
  sharedMemory: 1Gi
  env: []
  nodeSelector: {}
  tolerations: []
  securityContext: {}

hosts:
  resources: # the chips are added. No limits: a host has its machine to itself
    requests: {cpu: "8", memory: 32Gi}
  sharedMemory: 16Gi
  env: []
  nodeSelector: {}
  tolerations: []
  securityContext: {}
