{{- define "moe.headPod" -}}
{{- $pod := dict "root" . "own" .Values.head "storage" false -}}
metadata:
  labels:
    {{- include "moe.labels" . | nindent 4 }}
    app.kubernetes.io/component: head
  annotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false" # every slice would reload
spec:
  {{- include "moe.podSettings" $pod | nindent 2 }}
  nodeSelector: {{ toJson .Values.head.nodeSelector }}
  tolerations: {{ toJson .Values.head.tolerations }}
  containers:
    - name: head
      {{- include "moe.containerSettings" $pod | nindent 6 }}
      args:
        - |
          set -e
          {{ include "moe.openFiles" . }}
          echo '{}' >~/ray_bootstrap_config.yaml # without it, Ray probes the metadata servers of three clouds
          exec {{ include "moe.rayStart" . }} \
            --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
      env:
        {{- include "moe.env" $pod | nindent 8 }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: agent, containerPort: 52365}
        - {name: metrics, containerPort: 8080}
      {{- include "moe.rayProbes" . | nindent 6 }}
      resources: {{ toJson .Values.head.resources }}
      volumeMounts:
        {{- include "moe.mounts" $pod | nindent 8 }}
  volumes:
    {{- include "moe.volumes" $pod | nindent 4 }}
{{- end }}

{{- define "moe.hostPod" -}}
{{- $pod := dict "root" . "own" .Values.hosts "storage" true }}
{{- $own := .Values.hosts }}
{{- /* One CPU is what a host reserves, so each pod gets exactly one. It uses every core that it finds. */}}
{{- $offer := "--num-cpus=1" }}
{{- if not .Values.cpuHosts }}
  {{- $slice := include "moe.slice" .Values | fromYaml }}
  {{- $chips := dict "google.com/tpu" (toString $slice.chipsPerHost) }}
  {{- $offer = printf `--num-cpus=2 --resources='{"TPU": %d}'` (int $slice.chipsPerHost) }}
  {{- $own = dict
    "nodeSelector" (merge $slice.nodeSelector $own.nodeSelector)
    "tolerations" (append $own.tolerations (dict "key" "google.com/tpu" "operator" "Exists" "effect" "NoSchedule"))
    "resources" (merge (dict "requests" (deepCopy $chips) "limits" (deepCopy $chips)) $own.resources) }}
{{- end -}}
metadata:
  labels:
    {{- include "moe.labels" . | nindent 4 }}
    app.kubernetes.io/component: host
  annotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    {{- include "moe.fuseAnnotations" $pod | nindent 4 }}
spec:
  {{- include "moe.podSettings" $pod | nindent 2 }}
  restartPolicy: Never # so that KubeRay replaces the whole slice
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  {{- if .Values.cpuHosts }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "moe.labels" . | nindent 10 }}
          app.kubernetes.io/component: host
  {{- end }}
  containers:
    - name: host
      {{- include "moe.containerSettings" $pod | nindent 6 }}
      args:
        - |
          {{ include "moe.openFiles" . }}
          {{- include "moe.waitForHead" . | nindent 10 }}
          exec {{ include "moe.rayStart" . }} \
            --address={{ include "moe.head" . }}:6379 {{ $offer }}
      env:
        {{- include "moe.env" $pod | nindent 8 }}
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if not .Values.cpuHosts }}
        - {name: tpu-metrics, containerPort: 8431} # GKE collects libtpu's metrics only from a pod that declares this
        {{- end }}
      {{- include "moe.rayProbes" . | nindent 6 }}
      resources: {{ toJson $own.resources }}
      volumeMounts:
        {{- include "moe.mounts" $pod | nindent 8 }}
  volumes:
    {{- include "moe.volumes" $pod | nindent 4 }}
{{- end }}

{{- $head := include "moe.headPod" . | fromYaml }}
{{- $host := include "moe.hostPod" . | fromYaml }}
{{- $digest := list $head $host | toJson | sha256sum }}
{{- /* KubeRay leaves running pods as they are, so the front-ends would move on and the hosts would not. */}}
{{- if .Release.IsUpgrade }}
  {{- $running := lookup "ray.io/v1" "RayCluster" .Release.Namespace (include "moe.rayCluster" .) }}
  {{- if ne $digest (dig "metadata" "annotations" "moe-cluster/pods" $digest $running) }}
    {{- fail "this upgrade changes the pods of the head or the hosts (their image, slice, buckets, volumes or settings), which cannot be done in place: install a second release and switch traffic to it, as docs/gke.md shows" }}
  {{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "moe.rayCluster" . }}
  labels:
    {{- include "moe.labels" . | nindent 4 }}
  annotations:
    ray.io/overwrite-container-cmd: "true" # the commands below run as they stand
    moe-cluster/pods: {{ quote $digest }}
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {}
    template:
      {{- toYaml $head | nindent 6 }}
  workerGroupSpecs:
    - groupName: slice
      {{- /* CPU hosts belong to no slice: any free ones will do for a front-end. */}}
      {{- $groups := mul .Values.replicas (.Values.cpuHosts | default 1) }}
      replicas: {{ $groups }}
      minReplicas: {{ $groups }}
      maxReplicas: {{ $groups }}
      numOfHosts: {{ if .Values.cpuHosts }}1{{ else }}{{ (include "moe.slice" .Values | fromYaml).hosts }}{{ end }}
      rayStartParams: {}
      template:
        {{- toYaml $host | nindent 8 }}
