"""The shapes that a kernel can take. Each turns a fused group and a schedule into tile IR."""
