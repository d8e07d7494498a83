"""Few-shot image classification by meta-learning."""
