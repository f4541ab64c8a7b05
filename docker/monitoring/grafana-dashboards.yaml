apiVersion: 1
providers:
  - name: mlserver-llm
    type: file
    options:
      path: /etc/dashboards
