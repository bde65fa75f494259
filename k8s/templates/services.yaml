apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "moe.frontEndLabels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moe.frontEndLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc, appProtocol: grpc}
    {{- /* A client dials the number that the front-end tells it, so this one is fixed. */}}
    {{- if ne (int .Values.service.port) 50053 }}
    - {name: direct, port: 50053, targetPort: direct}
    {{- end }}
---
# The one above ties a connection to one pod. This name resolves to every ready pod, for clients that spread their calls.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replicas
  labels:
    {{- include "moe.frontEndLabels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "moe.frontEndLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: direct, port: 50053, targetPort: direct}
