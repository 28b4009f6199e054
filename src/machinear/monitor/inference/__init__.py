"""Running models on the audio of a sensor."""
