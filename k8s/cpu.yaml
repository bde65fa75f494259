# A trial on any cluster that has KubeRay: helm install moe k8s --values k8s/cpu.yaml --set image=IMAGE
cpuHosts: 2
model: ibm-granite/granite-3.1-1b-a400m-instruct

frontEnd:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 4Gi}
head:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 4Gi}
hosts:
  resources:
    requests: {cpu: "1", memory: 4Gi}
  sharedMemory: 1Gi
