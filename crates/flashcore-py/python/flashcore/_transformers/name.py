"""What Transformers knows FlashCore by, and what FlashCore's errors call a layer's tensors."""

# Transformers takes any name with a lower-case "flash" in it for FlashAttention, and tries to import that.
NAME = "FlashCore"

ALIASES = "q=query k=key v=value mask=attention_mask scale=scaling"
