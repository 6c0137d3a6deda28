"""The learner: its state, its compiled update, and the devices that it runs on."""
