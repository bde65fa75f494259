{{- if not (or .Values.tls.secret .Values.tls.insecure) }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "moe.tls" .) }}
{{- /* One that another release has made is used as it is. */}}
{{- if or (not $earlier) (eq .Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $earlier)) }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "moe.tls" . | quote }}
  labels:
    {{- include "moe.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # clients trust it, and the next release may share it
{{- if $earlier }}
data: {{ toJson $earlier.data }}
{{- else }}
{{- /* It is good for any Service of the namespace, and for a port-forward. The authority's key is kept nowhere. */}}
{{- $names := list "moe-cluster" "localhost" .Release.Name (print .Release.Name "-replicas") }}
{{- range list .Release.Name (print .Release.Name "-replicas") }}
  {{- $names = append $names (print . "." $.Release.Namespace) }}
{{- end }}
{{- $names = concat $names (list (printf "*.%s.svc" .Release.Namespace) (printf "*.%s.svc.cluster.local" .Release.Namespace)) }}
{{- $authority := genCA (print "moe-cluster authority " (randAlphaNum 8)) 7300 }}
{{- $own := genSignedCert "moe-cluster" (list "127.0.0.1") $names 7300 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $own.Cert }}
  tls.key: {{ b64enc $own.Key }}
{{- end }}
{{- end }}
{{- end }}
