"""Questions about users' documents: reading files, wording prompts, and answering."""
