{{- /* What the schema cannot say, or not clearly. This file renders nothing. */}}
{{- if not .Values.model }}
  {{- fail "set model: a Hugging Face name, a folder in volumes, or gs://BUCKET/FOLDER" }}
{{- end }}
{{- if not (regexMatch `^(gs://[a-z0-9][a-z0-9._-]+(/.*)?|[^:]+)$` .Values.model) }}
  {{- fail (printf "model is a Hugging Face name, a folder in volumes, or gs://BUCKET/FOLDER; got %q" .Values.model) }}
{{- end }}
{{- if not .Values.image }}
  {{- fail "set image: the one that you built from the Dockerfile" }}
{{- end }}
{{- if and .Values.cpuHosts (or .Values.tpu .Values.chipsPerHost) }}
  {{- fail "set tpu and chipsPerHost, or cpuHosts, not both" }}
{{- end }}
{{- $volumes := list }}
{{- range .Values.volumes }}
  {{- if has .name (concat $volumes (list "tmp" "home" "shared-memory" "model" "cache" "tls")) }}
    {{- fail (printf "the pods already have a volume named %s; choose another name" .name) }}
  {{- end }}
  {{- $volumes = append $volumes .name }}
{{- end }}
{{- range .Values.volumeMounts }}
  {{- if not (has .name $volumes) }}
    {{- fail (printf "volumeMounts names %s, which is not in volumes" .name) }}
  {{- end }}
{{- end }}
{{- if and .Values.cache.bucket .Values.cache.claim }}
  {{- fail "set cache.bucket or cache.claim, not both" }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
  {{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if and .Values.tls.insecure .Values.tls.secret }}
  {{- fail "set tls.secret or tls.insecure, not both" }}
{{- end }}
{{- /* Beyond that KubeRay shortens the name of the head's Service, and the pods would look for the wrong one. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,36}$" .Release.Name) }}
  {{- fail "the release's name must start with a letter, and be at most 37 letters, digits and hyphens" }}
{{- end }}
