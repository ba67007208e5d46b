"""What `ktransformers doctor` finds. It has to work on a broken installation, so torch and the extension come late."""
