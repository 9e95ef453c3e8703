{{- /* Templates, unlike a chart's crds folder, are upgraded. */ -}}
{{- if and .Values.installCRDs (eq .Values.placement "self-managed") -}}
{{- $files := .Files.Glob "definitions/*.yaml" -}}
{{- if not $files -}}
  {{- fail "the chart's link to crds/ is lost, as in a Flux GitRepository; apply crds/ yourself and set installCRDs=false" -}}
{{- end -}}
{{- /* Deleting a CRD deletes the user's pools and NodeClasses with it. */ -}}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" -}}
{{- range $path, $_ := $files }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $found := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $found }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- if or (not $found) $isOurs }}
---
{{ merge $crd (dict "metadata" (dict "annotations" $kept)) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
