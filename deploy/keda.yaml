# Has KEDA keep as many vLLM Pods as dio says that the model needs. Set the names and the address.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  # The gauge is worked out from engines that run, so one must stay.
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine takes minutes to start, and takes its cache with it when it goes.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Gateways that share a store each give the whole fleet's figure.
        query: max(dio_engines_needed{model="my-model"})
        threshold: "1"
        # No gateway is not the same as no demand.
        ignoreNullValues: "false"
