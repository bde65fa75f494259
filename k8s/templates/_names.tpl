{{- define "moe.rayCluster" }}{{ .Release.Name }}-ray{{ end }}

{{/* The Service that KubeRay makes for the head. */}}
{{- define "moe.head" }}{{ include "moe.rayCluster" . }}-head-svc.{{ .Release.Namespace }}.svc{{ end }}

{{- define "moe.tokens" }}{{ .Values.tokens.secret | default (printf "%s-tokens" .Release.Name) }}{{ end }}

{{/* Named after the tokens' Secret, so that releases which share their tokens share their certificate too. */}}
{{- define "moe.tls" }}{{ .Values.tls.secret | default (printf "%s-tls" (include "moe.tokens" . | trimSuffix "-tokens")) }}{{ end }}

{{/* On everything. Not app.kubernetes.io/name, which on Ray's pods is KubeRay's to set. */}}
{{- define "moe.labels" -}}
app.kubernetes.io/part-of: moe-cluster
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "moe.frontEndLabels" -}}
{{ include "moe.labels" . }}
app.kubernetes.io/component: front-end
{{- end }}

{{/* The bucket of a gs:// model, if extraArgs name a file under its mount. The model itself is read without one. */}}
{{- define "moe.modelBucket" }}
{{- $bucket := trimPrefix "gs://" .Values.model | splitList "/" | first }}
{{- if and (hasPrefix "gs://" .Values.model) (toJson .Values.extraArgs | contains (print "/buckets/" $bucket)) }}{{ $bucket }}{{ end }}
{{- end }}
