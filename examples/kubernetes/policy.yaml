# Edit it and apply it again; the controller follows once the kubelet has passed the change on.
apiVersion: v1
kind: ConfigMap
metadata: {name: sandctl}
data:
  sandctl.yaml: |
    controller:
      name: team
      backend: kubernetes
      kubernetes: {storage: 5g}
      metrics: 0.0.0.0:9464
      api:
        listen: 0.0.0.0:8700
        behindProxy: true   # your Ingress or mesh ends TLS; without one, set tls instead
        keys:
          chat: {key: "${CHAT_KEY}"}
    agents:
      defaults:
        sandbox:
          mode: all
          docker: {image: registry.example.org/sandctl/base:1, memory: 1g}
      list:
        - {id: work}
