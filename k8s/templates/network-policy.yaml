{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "moe.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "moe.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Any port: Ray, JAX and the sequencer each pick their own.
    - from:
        - podSelector:
            matchLabels:
              {{- include "moe.labels" . | nindent 14 }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports:
        - port: grpc
        - port: direct
        {{- /* A host takes the first free one of these. Each is listed, since some network plugins ignore `endPort`. */}}
        {{- range untilStep 50054 50070 1 }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: metrics}]
    {{- end }}
{{- end }}
