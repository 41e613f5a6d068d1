apiVersion: v2
name: decisiond
description: A gateway that serves decision models
type: application
version: 0.2.0
appVersion: 0.2.0
# For the `sleep` action of a preStop hook.
kubeVersion: ">=1.30.0-0"
