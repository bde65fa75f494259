{{- $pod := dict "root" . "own" .Values.frontEnd "storage" true }}
{{- /* Seconds for a stopping pod's address to leave the Services, before it refuses calls. */}}
{{- $notice := 10 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "moe.frontEndLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge pod could reserve no slice
  minReadySeconds: 30 # gRPC looks a name up again at most this often, and must find the new pod before the next goes
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      {{- include "moe.frontEndLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moe.frontEndLabels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: front-end
        {{- include "moe.fuseAnnotations" $pod | nindent 8 }}
    spec:
      {{- include "moe.podSettings" $pod | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $notice .Values.drainTimeout 15 }}
      nodeSelector: {{ toJson .Values.frontEnd.nodeSelector }}
      tolerations: {{ toJson .Values.frontEnd.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "moe.frontEndLabels" . | nindent 20 }}
      containers:
        - name: front-end
          {{- include "moe.containerSettings" $pod | nindent 10 }}
          args:
            - |
              {{ include "moe.openFiles" . }}
              {{- include "moe.waitForHead" . | nindent 14 }}
              # The pod is a Ray node with nothing to offer. When that ends, as after the loss of the head, so does the server.
              {
                {{ include "moe.rayStart" . }} \
                  --address={{ include "moe.head" . }}:6379 --num-cpus=0 >&2
                kill $$$$ # Kubernetes halves these
              } &
              exec "$@"
            - front-end
            - moe-cluster
            - serve
            - {{ quote .Values.model }}
            - --ray-address={{ include "moe.head" . }}:6379
            {{- if .Values.cpuHosts }}
            - --hosts={{ int .Values.cpuHosts }}
            {{- else }}
            - --tpu={{ .Values.tpu }}
            {{- end }}
            - --group={{ .Release.Name }}
            - --listen=0.0.0.0
            - --port=50051
            - --health-port=50052
            - --direct-port=50053
            - --ingress-port=50054
            - --start-timeout={{ int .Values.startTimeout }}
            - --drain-timeout={{ int .Values.drainTimeout }}
            {{- if or .Values.cache.bucket .Values.cache.claim }}
            - --cache-dir=/cache
            {{- end }}
            {{- if .Values.tls.insecure }}
            - --insecure
            {{- else }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if .Values.tls.plaintextRows }}
            - --plaintext-rows
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/tls/ca.crt
            {{- end }}
            {{- with int .Values.spareSlots }}
            - --spare-slots={{ . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            {{- /* Helm reads a number as a float, and would print a large one with an exponent. */}}
            - {{ kindIs "string" . | ternary . (int64 .) | quote }}
            {{- end }}
          env:
            - {name: JAX_PLATFORMS, value: cpu}
            - name: MOE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "moe.tokens" . | quote }}, key: token}
            - name: MOE_CLUSTER_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "moe.tokens" . | quote }}, key: admin-token}
            {{- with .Values.huggingFace.secret }}
            - name: HF_TOKEN # the front-end hands it to the hosts
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- include "moe.env" $pod | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: direct, containerPort: 50053}
            - {name: metrics, containerPort: 8080}
          # Start-up ends when the port answers. Loading may then take any time: `serve` watches its progress itself.
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 50052, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: {{ $notice }}}
          resources: {{ toJson .Values.frontEnd.resources }}
          volumeMounts:
            {{- include "moe.mounts" $pod | nindent 12 }}
            {{- if not .Values.tls.insecure }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "moe.volumes" $pod | nindent 8 }}
        {{- if not .Values.tls.insecure }}
        - name: tls
          secret: {secretName: {{ include "moe.tls" . | quote }}, defaultMode: 288} # 0440
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "moe.frontEndLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "moe.frontEndLabels" . | nindent 6 }}
