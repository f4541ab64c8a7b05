# Answers a chat, and has a second model translate the answer.
apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata:
  name: answer-in-german
spec:
  # Never set `batch` on these steps: it would merge conversations.
  steps:
    - name: answer
    - name: translate
      inputs: [answer.outputs.role, answer.outputs.content]
  output:
    steps: [translate]
