{{- define "rackward.everywhere" -}}
{{ include "rackward.readRules" . }}
{{- if .Values.admissionCheck.enabled }}
- {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks/status, workloads/status], verbs: [patch]}
{{- end }}
{{- if include "rackward.enforces" . }}
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
# For the condition rackward.dev/blocked.
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
{{ include "rackward.guardRule" "create, patch, delete" }}
# To free the quota of a workload that Rackward rejects, and to mark one that retries.
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [patch]}
# For `rackward cancel`.
- {apiGroups: [ray.io], resources: [rayjobs], verbs: [delete]}
- {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [delete]}
- {apiGroups: [batch], resources: [jobs], verbs: [delete]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets/scale], verbs: [get, patch]}
- {apiGroups: [apps], resources: [statefulsets/scale], verbs: [patch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [delete]}
- {apiGroups: [kubeflow.org], resources: {{ include "rackward.kubeflowJobs" . }}, verbs: [delete]}
{{- if .Values.restartFailedJobs }}
- {apiGroups: [batch], resources: [jobs], verbs: [get, create]}
{{- end }}
{{- end }}
{{- end }}

{{- define "rackward.atHome" -}}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
{{- if include "rackward.enforces" . }}
- {apiGroups: [""], resources: [configmaps], verbs: [create, patch, delete]}
{{- if .Values.restartFailedJobs }}
- {apiGroups: [""], resources: [secrets], verbs: [get, create, delete]}
{{- end }}
{{- with include "rackward.testTemplate" . }}
- {apiGroups: [""], resources: [pods], verbs: [create]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ . }}], verbs: [get]}
{{- end }}
{{- end }}
{{- end }}

{{- include "rackward.account" (dict "root" . "suffix" "" "everywhere" (include "rackward.everywhere" .) "atHome" (include "rackward.atHome" .)) }}
