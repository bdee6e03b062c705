"""Every update but plain AdamW's, and the other ways to combine replicas' gradients."""
