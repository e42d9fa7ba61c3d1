from capneg_ops.cli import main

raise SystemExit(main())
