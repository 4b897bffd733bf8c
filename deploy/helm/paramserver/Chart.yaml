apiVersion: v2
name: paramserver
description: A parameter server that speaks plain HTTP
type: application
version: 0.2.0
appVersion: "0.2.0"
# For the label that gives a pod its index.
kubeVersion: ">=1.28.0-0"
