"""Types, subjects, versions, scopes and signing. No I/O and no clocks. Internal to capneg."""
