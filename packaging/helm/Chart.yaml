apiVersion: v2
name: trumpet
description: A network event monitor that checks every packet on every node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">= 1.25.0-0"
