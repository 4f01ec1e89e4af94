{{- if include "rackward.testTemplate" . }}
{{- $pod := .Values.validation.pod | default dict }}
{{- if not (and $pod.image .Values.validation.command) }}
{{- fail "validation.enabled needs validation.command and validation.pod.image." }}
{{- end }}
{{- /* The default GPUs are here, since Helm would merge those of values.yaml into a site's own. */}}
{{- $resources := deepCopy ($pod.resources | default dict) }}
{{- $limits := $resources.limits | default dict }}
{{- $asked := keys $limits ($resources.requests | default dict) | join " " }}
{{- if not (or $pod.resourceClaims (contains "gpu" $asked) (contains "nvidia.com/mig-" $asked)) }}
{{- $_ := set $limits "nvidia.com/gpu" 4 }}
{{- end }}
{{- range $name, $amount := $limits }}
{{- if kindIs "invalid" $amount }}{{ $_ := unset $limits $name }}{{ end }}
{{- end }}
{{- with $limits }}{{ $_ := set $resources "limits" . }}{{ end }}
{{- if and $pod.resourceClaims (not $resources.claims) }}
{{- $claims := list }}
{{- range $pod.resourceClaims }}{{ $claims = append $claims (dict "name" .name) }}{{ end }}
{{- $_ := set $resources "claims" $claims }}
{{- end }}
{{- $class := printf "%s-test" (include "rackward.globalName" .) }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $class }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
description: Rackward's test of a node, which gives way to any ordinary pod.
value: -1
preemptionPolicy: Never
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ include "rackward.testTemplate" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
template:
  metadata:
    {{- /* Not the chart's selector, which would let the pod through to NATS. */}}
    labels: {app.kubernetes.io/part-of: rackward, app.kubernetes.io/component: test}
    annotations: {{ $pod.annotations | default dict | toJson }}
  spec:
    restartPolicy: Never
    automountServiceAccountToken: false
    enableServiceLinks: false
    priorityClassName: {{ $class }}
    {{- with .Values.imagePullSecrets }}
    imagePullSecrets: {{ toJson . }}
    {{- end }}
    {{- range $key := list "tolerations" "volumes" "resourceClaims" "runtimeClassName" "hostNetwork" }}
    {{- with get $pod $key }}
    {{ $key }}: {{ toJson . }}
    {{- end }}
    {{- end }}
    containers:
      - name: test
        image: {{ quote $pod.image }}
        resources: {{ toJson $resources }}
        {{- range $key := list "env" "volumeMounts" "securityContext" }}
        {{- with get $pod $key }}
        {{ $key }}: {{ toJson . }}
        {{- end }}
        {{- end }}
{{- end }}
