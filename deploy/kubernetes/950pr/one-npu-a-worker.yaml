# Ascend Device Plugin offers a 950 as huawei.com/npu. A growing table may pass through host memory.
# Run the plugin's build without Volcano, device-plugin-npu-v*.yaml: the other refuses these pods.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: { cpu: "4", memory: 128Gi, huawei.com/npu: 1 }
    limits: { memory: 128Gi, huawei.com/npu: 1 }
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/args/-
  value: '--resources={"NPU": 1}'
# Ascend Docker Runtime mounts the driver into the container, and CANN writes logs of its own.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/securityContext/readOnlyRootFilesystem
  value: false
