{{- if include "rackward.bundlesNats" . }}
{{- $name := printf "%s-nats" (include "rackward.name" .) }}
{{- $nats := .Values.nats.bundled }}
{{- if not $nats.tokenSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
data:
  {{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
  {{- range $key := list "token" "agent-token" "viewer-token" }}
  {{ $key }}: {{ $kept | dig "data" $key (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
---
{{- end }}
{{- $tlsName := include "rackward.tlsSecret" . }}
{{- $tls := lookup "v1" "Secret" .Release.Namespace $tlsName | dig "data" dict }}
{{- if not $nats.tlsSecret }}
{{- if not $tls }}
{{- /* The CA's key is thrown away, so it signs nothing else. Loopback is for `kubectl port-forward`. */}}
{{- $ca := genCA "Rackward NATS CA" 3650 }}
{{- $inNamespace := printf "%s.%s" $name .Release.Namespace }}
{{- $hosts := list $name $inNamespace (printf "%s.svc" $inNamespace) "localhost" }}
{{- $made := genSignedCert $name (list "127.0.0.1") $hosts 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $tlsName }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
data: {{ toJson $tls }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
data:
  server.conf: |
    port: 4222
    http_port: 8222
    max_payload: 8MB
    tls {
      cert_file: "/etc/nats-tls/tls.crt"
      key_file: "/etc/nats-tls/tls.key"
      timeout: 10
    }
    jetstream {
      store_dir: "/data"
      sync_interval: always
    }
    # deploy/nats/accounts.conf says why each role has an account of its own, and why there is one export.
    accounts {
      CONTROLLERS {
        jetstream: enabled
        users: [{ user: "rackward", password: $QUOTED_TOKEN }]
        {{- if include "rackward.hasConsole" . }}
        exports: [{
          service: ">"
          accounts: [VIEWERS{{ if .Values.agent.enabled }}, AGENTS{{ end }}]
          response_type: stream
          response_threshold: "30s"
        }]
        {{- else if .Values.agent.enabled }}
        exports: [{ service: "rackward.>", accounts: [AGENTS] }]
        {{- end }}
      }
      {{- if include "rackward.hasConsole" . }}
      {{- $reads := list "$JS.API.STREAM.NAMES" }}
      {{- range list "STREAM.INFO.%s" "STREAM.MSG.GET.%s" "CONSUMER.CREATE.%s.*" "CONSUMER.MSG.NEXT.%s.*" "CONSUMER.DELETE.%s.*" }}
      {{- $reads = append $reads (printf (print "$JS.API." .) (print "rackward-" $.Values.cluster)) }}
      {{- end }}
      VIEWERS {
        users: [{
          user: "viewer"
          password: $QUOTED_VIEWER_TOKEN
          permissions { publish: {{ toJson $reads }}, subscribe: ["_INBOX.>"] }
        }]
        imports: [
          {{- range append $reads "$JS.API.INFO" }}
          { service: { account: CONTROLLERS, subject: {{ quote . }} } }
          {{- end }}
        ]
      }
      {{- end }}
      {{- if .Values.agent.enabled }}
      AGENTS {
        users: [{
          user: "agent"
          password: $QUOTED_AGENT_TOKEN
          permissions {
            publish: ["rackward.*.fact.agent.*", "rackward.*.heartbeat.*"]
            subscribe: ["_INBOX.agent.>"]
          }
        }]
        imports: [
          { service: { account: CONTROLLERS, subject: "rackward.*.fact.agent.*" } }
          { service: { account: CONTROLLERS, subject: "rackward.*.heartbeat.*" } }
        ]
      }
      {{- end }}
    }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "rackward.selector" . | nindent 4 }}
    app.kubernetes.io/component: nats
  ports:
    - {name: nats, port: 4222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: nats
  template:
    metadata:
      labels:
        {{- include "rackward.selector" . | nindent 8 }}
        app.kubernetes.io/component: nats
      annotations:
        {{- /* The server reads its certificate as it starts, and a client reads the CA's at each connection. */}}
        checksum/certificate: {{ get $tls "tls.crt" | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "rackward.pod" . | nindent 6 }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tls
          secret: {secretName: {{ quote $tlsName }}, defaultMode: 0440}
      containers:
        - name: nats
          image: {{ quote $nats.image }}
          command: [nats-server, --config, /etc/nats/server.conf]
          {{- include "rackward.confined" . | nindent 10 }}
          resources: {{ toJson $nats.resources }}
          env:
            {{- include "rackward.tokenVariable" . | nindent 12 }}
            # The server parses a variable as a config value, and would take a leading digit for a number.
            - {name: QUOTED_TOKEN, value: '"$(NATS_TOKEN)"'}
            {{- if .Values.agent.enabled }}
            {{- include "rackward.agentTokenVariable" . | nindent 12 }}
            - {name: QUOTED_AGENT_TOKEN, value: '"$(NATS_AGENT_TOKEN)"'}
            {{- end }}
            {{- if include "rackward.hasConsole" . }}
            {{- include "rackward.viewerTokenVariable" . | nindent 12 }}
            - {name: QUOTED_VIEWER_TOKEN, value: '"$(NATS_VIEWER_TOKEN)"'}
            {{- end }}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: monitor, containerPort: 8222}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: tls, mountPath: /etc/nats-tls, readOnly: true}
            - {name: data, mountPath: /data}
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 20
            timeoutSeconds: 5
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $nats.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $nats.storage }}}
{{- if $nats.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: nats
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 4222}]
      from:
        - podSelector:
            matchLabels: {{- include "rackward.selector" . | nindent 14 }}
{{- end }}
{{- end }}
