"""The operator's work on a deployment: keys, enrolment, revocation, rotation and backup."""
