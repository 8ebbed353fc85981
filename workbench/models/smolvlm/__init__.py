"""SmolVLM2: Idefics3, trained on video whose frames are each given with their time."""
