{{/*
What the three kinds of pod share. Each template here takes a dict of
  root       the chart's context
  own        the pod's section of the values
  storage    whether it mounts the weights and the cache
*/}}

{{- define "moe.podSettings" -}}
serviceAccountName: {{ quote .root.Release.Name }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  {{- /* Clients may reach these ports, so Ray and JAX must not be given one when they ask for any that is free. */}}
  sysctls: [{name: net.ipv4.ip_local_reserved_ports, value: 50051-50069}]
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "moe.containerSettings" -}}
{{- $strict := dict "runAsNonRoot" true "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- range $key, $value := .own.securityContext }}{{ $_ := set $strict $key $value }}{{ end -}}
image: {{ quote .root.Values.image }}
securityContext: {{ toJson $strict }}
command: [bash, -c]
{{- end }}

{{- define "moe.env" -}}
- {name: HOME, value: /home/moe}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- {name: RAY_AUTH_MODE, value: token}
- name: RAY_AUTH_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "moe.tokens" .root | quote }}, key: ray-token}
{{- /* Or Prometheus would need the token above, with which it could run any code here. */}}
- {name: RAY_AUTH_SKIP_METRICS, value: "1"}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
- {name: RAY_COLOR_PREFIX, value: "0"}
{{- if not .root.Values.cpuHosts }}
- {name: TPU_LOG_DIR, value: /tmp/tpu_logs}
{{- end }}
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: ENABLE_RUNTIME_UPTIME_TELEMETRY, value: "0"}
{{- with .own.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "moe.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: home, mountPath: /home/moe}
- {name: shared-memory, mountPath: /dev/shm}
{{- if .storage }}
{{- with include "moe.modelBucket" .root }}
- {name: model, mountPath: /buckets/{{ . }}, readOnly: true}
{{- end }}
{{- if or .root.Values.cache.bucket .root.Values.cache.claim }}
- {name: cache, mountPath: /cache}
{{- end }}
{{- with .root.Values.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "moe.volumes" -}}
- {name: tmp, emptyDir: {}}
- {name: home, emptyDir: {}}
- name: shared-memory
  emptyDir: {medium: Memory, sizeLimit: {{ .own.sharedMemory }}}
{{- if .storage }}
{{- with include "moe.modelBucket" .root }}
- name: model
  csi:
    driver: gcsfuse.csi.storage.gke.io
    readOnly: true
    volumeAttributes: {bucketName: {{ quote . }}, mountOptions: "implicit-dirs,uid=1000,gid=1000"}
{{- end }}
{{- with .root.Values.cache.bucket }}
- name: cache
  csi:
    driver: gcsfuse.csi.storage.gke.io
    volumeAttributes: {bucketName: {{ quote . }}, mountOptions: "implicit-dirs,uid=1000,gid=1000"}
{{- end }}
{{- with .root.Values.cache.claim }}
- name: cache
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- with .root.Values.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Has GKE add the FUSE sidecar, without limits that would slow loading. */}}
{{- define "moe.fuseAnnotations" -}}
{{- if include "moe.volumes" . | contains "gcsfuse.csi.storage.gke.io" -}}
gke-gcsfuse/volumes: "true"
gke-gcsfuse/cpu-limit: "0"
gke-gcsfuse/memory-limit: "0"
gke-gcsfuse/ephemeral-storage-limit: "0"
{{- end }}
{{- end }}

{{/* Takes the chart's context. Not port 6379: that opens before the head is a node, and `ray start` fails until it is. */}}
{{- define "moe.waitForHead" -}}
trap exit TERM
until (: </dev/tcp/{{ include "moe.head" . }}/52365) 2>/dev/null; do
  echo "waiting for the Ray head at {{ include "moe.head" . }}" >&2
  sleep 2
done
{{- end }}

{{/* The next three take nothing. */}}

{{- define "moe.openFiles" -}}
ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard
{{- end }}

{{/* Rows never pass through the object store. */}}
{{- define "moe.rayStart" -}}
ray start --log-style=record --log-color=false --block --node-ip-address="$POD_IP" --num-gpus=0 --object-store-memory=268435456 --metrics-export-port=8080 --dashboard-agent-listen-port=52365
{{- end }}

{{/* Stated here because some of KubeRay's own need wget in the image, and the dashboard on the pod's address. */}}
{{- define "moe.rayProbes" -}}
readinessProbe:
  httpGet: {path: /api/healthz, port: 52365}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 6
livenessProbe:
  httpGet: {path: /api/healthz, port: 52365}
  initialDelaySeconds: 60
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 12
{{- end }}
