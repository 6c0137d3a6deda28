"""The Ray executor and embedded Ray. Nothing else imports Ray, and this does only when a run needs it."""
