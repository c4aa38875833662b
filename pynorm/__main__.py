from pynorm import _cli

raise SystemExit(_cli.main())
