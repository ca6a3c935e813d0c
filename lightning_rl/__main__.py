from lightning_rl.commands import main

main()
