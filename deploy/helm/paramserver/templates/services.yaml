# Gives each server a lasting name. They must find each other before they are ready, to restore.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "paramserver.name" . }}-peers
  labels: {{- include "paramserver.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "paramserver.selector" . | nindent 4 }}
  ports:
    - {name: {{ include "paramserver.scheme" . }}, port: 8000, targetPort: http}
---
# The one URL that callers need.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "paramserver.name" . }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
spec:
  selector: {{- include "paramserver.selector" . | nindent 4 }}
  ports:
    - {name: {{ include "paramserver.scheme" . }}, port: 8000, targetPort: http}
