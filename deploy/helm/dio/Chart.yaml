apiVersion: v2
name: dio
description: A load balancer for LLM serving
version: 0.7.0
appVersion: 0.7.0
kubeVersion: ">=1.26.0-0"
