apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: relay-autoscaler
spec:
  secretTargetRef:
    - {parameter: connection, name: relay-autoscaler, key: DATABASE_URL}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: relay
spec:
  scaleTargetRef: {name: relay}
  minReplicaCount: 2 # with none, no schedule would fire and no source would be read
  maxReplicaCount: 8 # each needs workers + 1 connections
  triggers:
    - type: postgresql
      authenticationRef: {name: relay-autoscaler}
      metadata:
        query: SELECT sum(ready)::bigint FROM relay.backlog
        targetQueryValue: "5000" # for each pod: about what one gets through in a minute
